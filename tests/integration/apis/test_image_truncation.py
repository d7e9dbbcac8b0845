"""`truncation: auto` truncates again when the engine counts more tokens for the images than preprocess estimated."""

import pytest

from tests.support.api_variants import RESPONSES_PATH
from tests.support.attachments import make_data_url, make_png
from tokenbus.schemas.request import MAX_OVERFLOW_RETRIES

IMAGE_COUNT = 200
IMAGE_MESSAGE = {"role": "user", "content": [{"type": "input_image", "image_url": make_data_url(make_png((0, 0, 0)))}]}


@pytest.fixture
def send_images(post, engines, monkeypatch):
    """`send_images(max_image_count, truncation)` returns the status, and the image count of each engine request."""

    def send_request(max_image_count, truncation):
        image_counts = []

        def get_validation_error(message):
            image_counts.append(len(message.media_refs.items))
            return "The prompt is longer than the maximum model length" if image_counts[-1] > max_image_count else None

        monkeypatch.setattr(engines["vision"], "_get_validation_error", get_validation_error)
        response = post(RESPONSES_PATH, model="vision", input=[IMAGE_MESSAGE] * IMAGE_COUNT, truncation=truncation)
        return response.status_code, image_counts

    return send_request


def test_prompt_is_truncated_again_after_engine_overflow(send_images):
    status, image_counts = send_images(max_image_count=100, truncation="auto")
    assert status == 200
    assert image_counts[0] == IMAGE_COUNT
    assert 50 < image_counts[-1] <= 100


@pytest.mark.parametrize(("truncation", "retry_count"), [("auto", MAX_OVERFLOW_RETRIES), ("disabled", 0)])
def test_engine_overflow_is_returned_when_truncation_cannot_help(send_images, truncation, retry_count):
    status, image_counts = send_images(max_image_count=0, truncation=truncation)
    assert (status, len(image_counts)) == (400, 1 + retry_count)
