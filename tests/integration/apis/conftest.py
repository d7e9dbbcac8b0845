"""One stack for this package, with an engine for each model type that it needs. The first has Qwen3's template."""

import contextlib

import pytest

from tests.support.mock_vllm import MockVllmEngine
from tests.support.model import FAMILY_TOKEN_PATTERN, HARMONY_TOKENS, build_model
from tests.support.stack import Stack
from tests.support.stack_options import SHORT_CONTEXT_LENGTH
from tests.support.templates import VISION_TEMPLATE, read_template


@pytest.fixture(scope="package")
def shared_stack(tmp_path_factory):
    directory = tmp_path_factory.mktemp("apis")
    qwen_model = build_model(directory / "qwen", small=True)
    vision_model = build_model(directory / "vision", chat_template=VISION_TEMPLATE, small=True)
    harmony_tokens = FAMILY_TOKEN_PATTERN.findall(read_template("gptoss")) + HARMONY_TOKENS
    harmony_model = build_model(directory / "gptoss", "gptoss", special=harmony_tokens, small=True)
    engines = [
        MockVllmEngine(qwen_model),
        MockVllmEngine(qwen_model, name="short", context_length=SHORT_CONTEXT_LENGTH),
        MockVllmEngine(vision_model, name="vision", supports_vision=True, accepts_media=True),
        MockVllmEngine(vision_model, name="no-media", supports_vision=True),
        MockVllmEngine(harmony_model, name="gptoss", supports_vision=True, accepts_media=True),
    ]
    with contextlib.ExitStack() as exit_stack:
        yield exit_stack.enter_context(Stack(directory, *map(exit_stack.enter_context, engines)))


@pytest.fixture
def model(engine):
    return engine.model
