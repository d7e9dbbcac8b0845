"""All turns of a conversation have one affinity hash, however the client continues it."""

import json

import pytest
from msgspec.structs import replace

from tokenbus.apis.responses.decoder import decode_request
from tokenbus.coordinator.router import compute_affinity_hash
from tokenbus.schemas.request import ChatInput

QUESTION = {"role": "user", "content": "Hi"}
HISTORY = [QUESTION, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": "More"}]


def make_request(**fields):
    return decode_request(json.dumps({"model": "m", **fields}).encode(), "tenant").request


@pytest.mark.parametrize("store", [True, False])
def test_resent_history_has_the_hash_of_its_first_turn(store):
    first, second, other = (
        compute_affinity_hash(make_request(input=items, store=store)) for items in ([QUESTION], HISTORY, "Bye")
    )
    assert first == second != other


def test_turns_of_a_stored_conversation_have_one_hash():
    first, second, other = (
        compute_affinity_hash(make_request(input=text, conversation=conversation_id))
        for text, conversation_id in [("Hi", "conv_1"), ("More", "conv_1"), ("Hi", "conv_2")]
    )
    assert first == second != other


def test_chained_turn_and_agent_step_have_the_hash_of_the_first_turn():
    first = make_request(input="Hi")
    chained = make_request(input="More", previous_response_id=first.params.id)
    compacted_step = replace(first, input=ChatInput([]), params=replace(first.params, model_call_number=3))
    assert len({compute_affinity_hash(request) for request in (first, chained, compacted_step)}) == 1
