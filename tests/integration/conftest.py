"""Fixtures of the integration tests. Most tests share one mock engine and one `tokenbus up` per xdist worker."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openai
import pytest

from tests.support.api_variants import API_VARIANTS, ApiVariant, NormalizedResponse
from tests.support.broker import run_broker
from tests.support.mock_vllm import MockVllmEngine
from tests.support.model import ModelFixture, build_model
from tests.support.stack import Stack


@pytest.fixture(scope="session")
def model(tmp_path_factory: pytest.TempPathFactory) -> ModelFixture:
    """A model with Qwen3's template."""
    return build_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def shared_stack(model: ModelFixture, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Stack]:
    """The stack that `stack` returns. A module that needs other options, or kills processes, overrides this."""
    with MockVllmEngine(model) as engine, Stack(tmp_path_factory.mktemp("stack"), engine) as stack:
        yield stack


@pytest.fixture
def stack(shared_stack: Stack) -> Stack:
    """A ready stack whose engines have been reset."""
    for engine in shared_stack.engines:
        engine.reset()
    shared_stack.wait_until_ready()
    return shared_stack


@pytest.fixture
def engine(stack: Stack) -> MockVllmEngine:
    return stack.engines[0]


@pytest.fixture
def client(stack: Stack) -> openai.OpenAI:
    return stack.client


@pytest.fixture(params=API_VARIANTS, ids=str)
def api_variant(request: pytest.FixtureRequest) -> ApiVariant:
    """Each OpenAI API, streaming and non-streaming."""
    return request.param


@pytest.fixture
def send_prompt(
    api_variant: ApiVariant, client: openai.OpenAI, engine: MockVllmEngine
) -> Callable[..., NormalizedResponse]:
    """`send_prompt(text, **fields)` sends `text` to `engine` through `api_variant`."""
    return functools.partial(api_variant.send_prompt, client, engine.name)


@pytest.fixture
def create_response(client: openai.OpenAI, engine: MockVllmEngine) -> Callable[..., Any]:
    """`create_response(input, after=response, **fields)` creates a response, chained to `after` if given."""

    def send_request(input: Any, after: Any = None, **fields: Any) -> Any:
        previous_id = after.id if after else openai.omit
        return client.responses.create(model=engine.name, input=input, previous_response_id=previous_id, **fields)

    return send_request


@pytest.fixture
def broker(tmp_path: Path) -> Iterator[str]:
    """The URL of an empty broker."""
    with run_broker(tmp_path / "broker") as url:
        yield url


@pytest.fixture
def enter_context() -> Iterator[Callable[[Any], Any]]:
    """`enter_context(manager)` runs an engine, a stack or a process until the test ends, and returns it."""
    with contextlib.ExitStack() as exit_stack:
        yield exit_stack.enter_context


@pytest.fixture(scope="session")
def small_model(tmp_path_factory: pytest.TempPathFactory) -> ModelFixture:
    """A model with Qwen3's template and a small vocabulary, which workers load faster."""
    return build_model(tmp_path_factory.mktemp("small"), small=True)


@pytest.fixture
def engines(stack):
    """The stack's engines, by model name."""
    return {engine.name: engine for engine in stack.engines}


@pytest.fixture
def post(stack, engine):
    """`post(path, **fields)` posts a body for `engine`'s model, and returns the HTTP response."""
    return lambda path, **fields: stack.http.post(path, json={"model": engine.name, **fields})


@pytest.fixture(params=[False, True], ids=["non-streaming", "streaming"])
def stream(request):
    return request.param
