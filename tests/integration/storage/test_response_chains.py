"""Stored responses, and conversations continued from them."""

import re

import openai
import pytest

from tests.support.api_variants import RESPONSES_PATH
from tests.support.raw_http import assert_error_response

MB = 1_000_000


def get_prompt_turns(engine):
    """Return the (role, text) pairs in the last prompt of `engine`."""
    return re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", engine.last_request.prompt, re.DOTALL)


def get_user_texts(engine):
    return [text for role, text in get_prompt_turns(engine) if role == "user"]


def test_chat_prompt_preserves_message_order(client, engine):
    messages = [("system", "Be brief."), ("user", "Question 1"), ("assistant", "Answer 1"), ("user", "Question 2")]
    client.chat.completions.create(
        model=engine.name, messages=[{"role": role, "content": text} for role, text in messages]
    )
    assert get_prompt_turns(engine) == messages


def test_chain_prompt_contains_each_earlier_turn_once(create_response, engine):
    response = None
    for color in ["red", "green", "blue"]:
        engine.set_response(f"I like {color}.")
        response = create_response(color, after=response)
    assert get_prompt_turns(engine) == [
        ("user", "red"),
        ("assistant", "I like red."),
        ("user", "green"),
        ("assistant", "I like green."),
        ("user", "blue"),
    ]


def test_branch_prompt_contains_only_its_ancestors(create_response, engine):
    red_response = create_response("red")
    blue_response = create_response("blue", after=create_response("green", after=red_response))
    grey_response = create_response("grey", after=red_response)
    assert get_user_texts(engine) == ["red", "grey"]
    assert grey_response.previous_response_id == red_response.id
    create_response("pink", after=blue_response)
    assert get_user_texts(engine) == ["red", "green", "blue", "pink"]


def test_streamed_response_is_continuable_at_completed_event(create_response, engine):
    for event in create_response("red", stream=True):
        if event.type == "response.completed":
            create_response("green", after=event.response)
    assert get_prompt_turns(engine) == [("user", "red"), ("assistant", "Hello there."), ("user", "green")]


def test_response_output_is_accepted_as_input(create_response, engine):
    engine.set_response("<think>hm</think>Yes.")
    output = [item.to_dict() for item in create_response("red", store=False).output]
    create_response([{"role": "user", "content": "red"}, *output, {"role": "user", "content": "green"}])
    assert get_prompt_turns(engine) == [("user", "red"), ("assistant", "Yes."), ("user", "green")]


def test_history_excludes_text_after_stop_string(create_response, engine):
    engine.set_response(["Blue END more"])
    create_response("green", after=create_response("red", extra_body={"stop": ["END"]}))
    assert get_prompt_turns(engine)[1] == ("assistant", "Blue ")


def test_instructions_start_prompt_and_are_not_inherited(create_response, engine):
    first_response = create_response("red", instructions="Be brief.")
    assert get_prompt_turns(engine) == [("system", "Be brief."), ("user", "red")]
    assert create_response("green", after=first_response).instructions is None
    assert get_prompt_turns(engine) == [("user", "red"), ("assistant", "Hello there."), ("user", "green")]
    create_response("blue", after=first_response, instructions="Be kind.")
    assert get_prompt_turns(engine) == [
        ("system", "Be kind."),
        ("user", "red"),
        ("assistant", "Hello there."),
        ("user", "blue"),
    ]


def test_history_retains_system_messages(create_response, engine):
    first_response = create_response(
        [{"role": "system", "content": "Use metric units."}, {"role": "user", "content": "red"}]
    )
    create_response("green", after=first_response)
    assert get_prompt_turns(engine)[0] == ("system", "Use metric units.")
    create_response("green", after=first_response, instructions="Be brief.")
    assert re.findall("Be brief|Use metric|red|green", engine.last_request.prompt) == [
        "Be brief",
        "Use metric",
        "red",
        "green",
    ]


def test_response_is_not_written_when_store_is_false(create_response, stack, client, engine):
    first_response = create_response("red")
    initial_write_count = stack.jetstream.count_writes()
    response = create_response(
        "green", after=first_response, store=False, instructions=engine.model.make_filler_text(10_000)
    )
    assert get_user_texts(engine) == ["red", "green"]
    assert stack.jetstream.count_writes() == initial_write_count
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)


def test_deleted_response_cannot_be_retrieved_or_continued(create_response, stack):
    response = create_response("red")
    path = f"{RESPONSES_PATH}/{response.id}"
    deletion = stack.http.delete(path).json()
    assert (deletion["id"], deletion["deleted"]) == (response.id, True)
    assert_error_response(stack.http.get(path), 404)
    assert_error_response(stack.http.delete(path), 404)
    with pytest.raises(openai.BadRequestError) as error:
        create_response("green", after=response)
    assert (error.value.param, error.value.code) == ("previous_response_id", "response_not_found")


@pytest.mark.parametrize("deleted_index", [0, 1, 2])
def test_continuation_error_names_deleted_ancestor_when_cache_is_warm(create_response, client, engine, deleted_index):
    chain = [create_response("red")]
    for color in ["green", "blue"]:
        chain.append(create_response(color, after=chain[-1]))
    create_response("warm", after=chain[-1])
    client.responses.delete(chain[deleted_index].id)
    with pytest.raises(openai.BadRequestError, match=chain[deleted_index].id) as error:
        create_response("grey", after=chain[-1])
    assert (error.value.param, error.value.code) == ("previous_response_id", "response_not_found")
    assert len(engine.requests) == 4


def test_delete_response_preserves_parent_and_child(create_response, client, engine, model):
    instructions = model.make_filler_text(10_000)
    red_response = create_response("red", instructions=instructions)
    green_response = create_response("green", after=red_response, instructions=instructions)
    blue_response = create_response("blue", after=green_response, instructions=instructions)
    client.responses.delete(green_response.id)
    assert client.responses.retrieve(blue_response.id) == blue_response
    create_response("grey", after=red_response)
    assert get_user_texts(engine) == ["red", "grey"]


def test_storage_grows_linearly_with_turn_count(create_response, stack, engine, model):
    texts = [model.make_filler_text(10_000, seed) for seed in range(200)]
    initial_bytes = stack.jetstream.get_total_bytes()
    response = None
    for text in texts:
        engine.reset()
        response = create_response(text, after=response)
    assert get_user_texts(engine) == texts
    assert 2 * MB < stack.jetstream.get_total_bytes() - initial_bytes < 3 * MB


def test_repeated_instructions_are_stored_once(create_response, stack, model):
    instructions = model.make_filler_text(100_000)
    initial_bytes = stack.jetstream.get_total_bytes()
    response = None
    for _ in range(10):
        response = create_response("again", after=response, instructions=instructions)
    assert stack.jetstream.get_total_bytes() - initial_bytes < 150_000
