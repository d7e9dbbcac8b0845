"""One stack for this package, with a vision model and low batch limits."""

from collections.abc import Iterator

import pytest

from tests.support.mock_vllm import MockVllmEngine
from tests.support.model import build_model
from tests.support.stack import Stack
from tests.support.stack_options import ENGINE_CAPACITY, MAX_BATCH_LINES
from tests.support.templates import VISION_TEMPLATE


@pytest.fixture(scope="package")
def shared_stack(tmp_path_factory) -> Iterator[Stack]:
    model = build_model(tmp_path_factory.mktemp("vision"), chat_template=VISION_TEMPLATE)
    options = ("--engine-capacity", ENGINE_CAPACITY, "--max-batch-lines", MAX_BATCH_LINES, "--max-file-mb", 4)
    engine = MockVllmEngine(model, supports_vision=True, accepts_media=True)
    with engine, Stack(tmp_path_factory.mktemp("stack"), engine, options=options) as stack:
        yield stack
