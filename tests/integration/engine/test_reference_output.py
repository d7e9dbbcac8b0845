"""The embedded engine's output for the default model equals that of transformers."""

import pytest

from tests.support.embedded_engine import run_engine
from tests.support.transformers_outputs import TRANSFORMERS_OUTPUTS
from tokenbus.schemas.settings import DEFAULT_MODEL


@pytest.mark.timeout(900)  # The first run downloads the model.
def test_default_model_in_float32_matches_greedy_output_of_transformers():
    expected = TRANSFORMERS_OUTPUTS["granite-4.0-350m"]
    with run_engine(DEFAULT_MODEL, "float32") as engine:
        uncached_completion, cached_completion = (
            engine.complete(expected["prompt_ids"], max_tokens=len(expected["greedy_ids"])) for _ in range(2)
        )
    assert (uncached_completion.cached_tokens, cached_completion.cached_tokens) == (0, 32)
    assert uncached_completion.output_ids == cached_completion.output_ids == expected["greedy_ids"]
