"""A request field that changes the result is honoured, or rejected by name."""

import json

import pytest

from tests.support.api_variants import CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH
from tests.support.messages import USER_MESSAGES
from tokenbus.apis.registry import API_ROUTES
from tokenbus.schemas.errors import ApiError


def decode_call(path, **fields):
    return API_ROUTES[path].decode(json.dumps({"model": "model", **fields}).encode(), "tenant")


def get_error_info(path, **fields):
    with pytest.raises(ApiError) as error:
        decode_call(path, **fields)
    assert error.value.info.status == 400
    return error.value.info


def make_result_messages(**fields):
    return [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "No.", **fields}]}]


@pytest.mark.parametrize("path", [RESPONSES_PATH, "/v1/responses/compact"])
@pytest.mark.parametrize(
    "fields",
    [
        {"instructions": "Be brief."},
        {"instructions": "Be brief.", "messages": USER_MESSAGES},
        {"tools": [{"type": "function", "name": "find"}], "query": "Hi"},
        {"previous_response_id": "resp_1", "inputs": "Hi"},
        {"conversation": "conv_1", "messages": USER_MESSAGES},
    ],
)
def test_input_is_required_when_prompt_may_be_under_another_key(path, fields):
    error_info = get_error_info(path, **fields)
    assert (error_info.code, error_info.param) == ("missing_required_parameter", "input")


def test_input_is_optional_in_continuation():
    assert decode_call(RESPONSES_PATH, previous_response_id="resp_1").chat_input.items == []


@pytest.mark.parametrize("conversation", ["", {"id": ""}])
def test_empty_conversation_id_is_rejected(conversation):
    assert get_error_info(RESPONSES_PATH, input="Hi", conversation=conversation).param.startswith("conversation")


def test_failed_tool_result_status_equals_is_error():
    def decode_items(**fields):
        return decode_call(MESSAGES_PATH, messages=make_result_messages(**fields)).inputs[0].items

    assert decode_items(status="failed") == decode_items(is_error=True) != decode_items()
    assert decode_items(status="completed") == decode_items()


def test_effort_of_system_message_applies_to_its_turn_only():
    def decode_effort(messages):
        call = decode_call(MESSAGES_PATH, messages=messages, thinking={"type": "adaptive"})
        return call.inputs[0].reasoning_effort

    turn = [*USER_MESSAGES, {"role": "system", "output_config": {"effort": "low"}}]
    assert decode_effort(turn) == "low"
    assert decode_effort([*turn, {"role": "assistant", "content": "Yes."}, *USER_MESSAGES]) is None


@pytest.mark.parametrize(
    ("path", "fields", "expected_param"),
    [
        (CHAT_PATH, {"store": True}, "store"),
        (RESPONSES_PATH, {"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        (RESPONSES_PATH, {"input": [{"type": "configuration_update", "tools": {"add": []}}]}, "input[0].type"),
        (RESPONSES_PATH, {"input": [{"type": "computer_call_output", "output": {"type": "x"}}]}, "input[0].type"),
        (RESPONSES_PATH, {"tools": [{"name": "f", "allowed_callers": ["programmatic"]}]}, "tools[0].allowed_callers"),
        (MESSAGES_PATH, {"tools": [{"name": "f", "allowed_callers": ["code_execution"]}]}, "tools[0].allowed_callers"),
        (MESSAGES_PATH, {"messages": make_result_messages(status="running")}, "messages[0].content[0].status"),
    ],
)
def test_unsupported_feature_is_rejected_by_name(path, fields, expected_param):
    error_info = get_error_info(path, **{"input": "Hi", "messages": USER_MESSAGES} | fields)
    assert (error_info.code, error_info.param) == ("unsupported_parameter", expected_param)


def test_disabled_features_are_accepted():
    decode_call(CHAT_PATH, messages=USER_MESSAGES, store=False)
    decode_call(RESPONSES_PATH, input="Hi", prompt_cache_options={"prewarm": False, "ttl": "30m"})


def test_empty_embedding_input_is_named_by_index():
    assert get_error_info("/v1/embeddings", input=["text"] * 17 + [""]).param == "input[17]"
