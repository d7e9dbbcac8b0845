import pytest
from msgspec.structs import replace

from tests.unit.coordinator.test_request_state import PARAMS
from tokenbus.coordinator import recovery
from tokenbus.schemas.bus_messages import ResumeState
from tokenbus.schemas.errors import INTERNAL_ERROR, WORKER_LOST, ErrorInfo
from tokenbus.schemas.request import ChatInput, InferenceRequest, RawPrompt, SamplingParams, ToolChoice
from tokenbus.schemas.stored.items import Tool
from tokenbus.schemas.stored.tokens import Usage

TOOLS = (Tool("find", "", b"{}"),)
MID_STREAM_STATE = ResumeState(token_ids=[1], prompt_usage=Usage(input_tokens=1))


@pytest.mark.parametrize(
    ("error_info", "failure_count", "expected"),
    [
        (WORKER_LOST, 0, True),
        (ErrorInfo(502, "engine_error", ""), recovery.MAX_RETRIES - 1, True),
        (ErrorInfo(429, "overloaded", ""), 0, True),
        (WORKER_LOST, recovery.MAX_RETRIES, False),
        (INTERNAL_ERROR, 0, False),
        (ErrorInfo(400, "engine_refused", ""), 0, False),
    ],
)
def test_only_retryable_errors_below_the_limit_are_retried(error_info, failure_count, expected):
    assert recovery.should_retry(error_info, failure_count=failure_count) is expected


@pytest.mark.parametrize(
    ("chat_input", "is_resumable"),
    [
        (ChatInput([], tools=TOOLS), True),
        (ChatInput([], tools=TOOLS, tool_choice=ToolChoice("none")), True),
        (ChatInput([], tools=TOOLS, tool_choice=ToolChoice("required")), False),
        (ChatInput([], tools=(Tool("find", "", b"{}", strict=True),)), False),
        (ChatInput([], output_schema=b"{}"), False),
    ],
)
def test_constrained_request_is_retried_only_before_its_first_token(chat_input, is_resumable):
    request = InferenceRequest(PARAMS, chat_input)
    assert recovery.can_start_engine_call(request, ResumeState())
    assert recovery.can_start_engine_call(request, MID_STREAM_STATE) is is_resumable


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (SamplingParams(seed=0), False),
        (SamplingParams(seed=0, temperature=0), True),
        (SamplingParams(frequency_penalty=0.5), False),
        (SamplingParams(presence_penalty=-1), False),
        (SamplingParams(presence_penalty=0, frequency_penalty=0), True),
    ],
)
def test_request_with_sampler_state_is_not_resumable(sampling, expected):
    assert recovery.is_resumable(InferenceRequest(replace(PARAMS, sampling=sampling), RawPrompt("Hi"))) is expected


def test_retry_delay_doubles_with_each_failure():
    assert [recovery.get_max_retry_delay(count) for count in (1, 2, 3)] == [0.1, 0.2, 0.4]
