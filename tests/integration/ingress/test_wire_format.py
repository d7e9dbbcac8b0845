"""Response bodies and stream events, validated strictly against the official SDK's types."""

import itertools
import json

import pytest
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.api_variants import CHAT_PATH, RESPONSES_PATH, ApiVariant
from tests.support.raw_http import parse_sse_events

EVENT_ADAPTER = TypeAdapter(ResponseStreamEvent)
OUTPUT_WITH_REASONING = "<think>ok</think>Looking at it now."

parametrize_output_limit = pytest.mark.parametrize(
    "output_limit", [None, 2, 5], ids=["complete", "truncated-in-reasoning", "truncated-in-content"]
)


@pytest.fixture
def post_prompt(stack, engine):
    def send_request(path, *, stream, **fields):
        return stack.http.post(path, json=ApiVariant(path, stream).build_body(engine.name, **fields))

    return send_request


@parametrize_output_limit
def test_chat_completion_matches_sdk_type(post_prompt, engine, output_limit):
    engine.set_response(OUTPUT_WITH_REASONING)
    completion = ChatCompletion.model_validate_json(
        post_prompt(CHAT_PATH, stream=False, output_limit=output_limit).text, strict=True
    )
    assert completion.model == engine.name


@parametrize_output_limit
def test_chat_chunks_match_sdk_type_and_share_id(post_prompt, engine, output_limit):
    engine.set_response(OUTPUT_WITH_REASONING)
    *events, last_event = parse_sse_events(post_prompt(CHAT_PATH, stream=True, output_limit=output_limit))
    chunks = [ChatCompletionChunk.model_validate_json(data, strict=True) for _, data in events]
    assert last_event == (None, "[DONE]")
    assert len({(chunk.id, chunk.created, chunk.model) for chunk in chunks}) == 1
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices == []
    assert [chunk for chunk in chunks if chunk.usage] == chunks[-1:]


def test_chat_chunks_have_one_choice_when_usage_is_not_requested(client, engine):
    stream = client.chat.completions.create(
        model=engine.name, messages=[{"role": "user", "content": "Hi"}], stream=True
    )
    assert {len(chunk.choices) for chunk in stream} == {1}


@parametrize_output_limit
def test_response_matches_sdk_type_and_stored_body(post_prompt, stack, engine, output_limit):
    engine.set_response(OUTPUT_WITH_REASONING)
    http_response = post_prompt(RESPONSES_PATH, stream=False, output_limit=output_limit, instructions="Be brief.")
    response = Response.model_validate_json(http_response.text, strict=True)
    assert (response.model, response.instructions, response.max_output_tokens) == (
        engine.name,
        "Be brief.",
        output_limit,
    )
    assert stack.http.get(f"{RESPONSES_PATH}/{response.id}").json() == http_response.json()


@parametrize_output_limit
def test_response_events_match_sdk_types_and_end_with_stored_body(post_prompt, stack, engine, output_limit):
    engine.set_response(OUTPUT_WITH_REASONING)
    *events, last_event = parse_sse_events(
        post_prompt(RESPONSES_PATH, stream=True, output_limit=output_limit, instructions="Be brief.")
    )
    assert last_event == (None, "[DONE]")
    for event_name, data in events:
        assert EVENT_ADAPTER.validate_json(data, strict=True).type == event_name
    event_name, data = events[-1]
    response = json.loads(data)["response"]
    assert event_name == ("response.incomplete" if output_limit else "response.completed")
    assert stack.http.get(f"{RESPONSES_PATH}/{response['id']}").json() == response


def test_response_stream_emits_lifecycle_events_in_order(create_response, engine):
    engine.set_response(["Hi", "!"])
    events = list(create_response("Hello", stream=True))
    assert [event_type for event_type, _ in itertools.groupby(event.type for event in events)] == [
        "response.created",
        "response.in_progress",
        "response.output_item.added",
        "response.content_part.added",
        "response.output_text.delta",
        "response.output_text.done",
        "response.content_part.done",
        "response.output_item.done",
        "response.completed",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-4].text, events[-3].part.text, events[-2].item.content[0].text) == ("Hi!", "Hi!", "Hi!")


def test_output_item_ids_and_indices_are_stable_within_stream(create_response, engine):
    engine.set_response(OUTPUT_WITH_REASONING)
    events = list(create_response("Hello", stream=True))
    output = events[-1].response.output
    assert [item.type for item in output] == ["reasoning", "message"]
    assert output[0].id != output[1].id
    indexed_item_ids = {
        (event.output_index, event.item.id if hasattr(event, "item") else event.item_id)
        for event in events
        if hasattr(event, "output_index")
    }
    assert indexed_item_ids == {(0, output[0].id), (1, output[1].id)}
    assert len({event.response.id for event in events if hasattr(event, "response")}) == 1


def test_sdk_stream_helpers_assemble_final_output(client, engine):
    engine.set_response(OUTPUT_WITH_REASONING)
    with client.responses.stream(model=engine.name, input="Hi") as stream:
        assert stream.get_final_response().output_text == "Looking at it now."
    with client.chat.completions.stream(model=engine.name, messages=[{"role": "user", "content": "Hi"}]) as stream:
        assert stream.get_final_completion().choices[0].message.content == "Looking at it now."


def test_model_list_matches_sdk_type(stack, engine):
    model_list = stack.http.get("/v1/models").json()
    assert model_list["object"] == "list"
    assert [Model.model_validate(entry, strict=True).id for entry in model_list["data"]] == [engine.name]


@pytest.mark.parametrize(
    ("path", "fields"),
    [(CHAT_PATH, {"model", "messages", "stop"}), (RESPONSES_PATH, {"model", "input", "previous_response_id", "store"})],
)
def test_openapi_document_describes_request_fields(stack, path, fields):
    document = stack.http.get("/openapi.json").json()

    def resolve_reference(node):
        target = document
        for key in node["$ref"].split("/")[1:]:
            target = target[key]
        return target

    def check_references(node):
        if isinstance(node, dict):
            if "$ref" in node:
                resolve_reference(node)
            for child in node.values():
                check_references(child)
        elif isinstance(node, list):
            for child in node:
                check_references(child)

    check_references(document)
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert (resolve_reference(schema) if "$ref" in schema else schema)["properties"].keys() >= fields


def test_docs_page_references_openapi_document(stack):
    page = stack.http.get("/docs")
    assert page.status_code == 200
    assert "/openapi.json" in page.text
