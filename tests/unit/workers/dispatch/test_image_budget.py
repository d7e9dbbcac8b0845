"""A dispatch worker bounds the images of its running calls."""

import pytest

from tokenbus.schemas.errors import ApiError
from tokenbus.workers.dispatch.image_budget import ImageBudget

MEBIBYTE_URL = "a" * 2**20


def test_large_images_are_rejected_while_budget_is_used_and_small_ones_are_admitted():
    budget = ImageBudget()
    with budget.reserve([MEBIBYTE_URL] * 80):
        with pytest.raises(ApiError, match="take 80 MiB"), budget.reserve([MEBIBYTE_URL] * 5):
            pass
        with budget.reserve([MEBIBYTE_URL]):
            pass
    with budget.reserve([MEBIBYTE_URL] * 80):
        pass
