import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenbus.apis import json_size
from tokenbus.apis.decoding import BodyDecoder
from tokenbus.apis.json_size import MAX_CONTAINERS, MAX_VALUES, check_embedded_json_size, measure_json
from tokenbus.apis.registry import API_ROUTES
from tokenbus.schemas.errors import ApiError

TEXTS = st.text('\\"[]{},:aé😀', max_size=8)
JSON_VALUES = st.recursive(
    TEXTS | st.integers(0, 9),
    lambda children: st.lists(children, min_size=1) | st.dictionaries(TEXTS, children, min_size=1),
    max_leaves=12,
)
LONG_STOP_STRINGS = [f"{index:03}" * 333 for index in range(64)]
LOGIT_BIAS = dict.fromkeys(range(1024), 1)


def list_values(value):
    children = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    return [value, *(descendant for child in children for descendant in list_values(child))]


def make_array(element: bytes, count: int) -> bytes:
    return b"[" + (element + b",") * (count - 1) + element + b"]"


def decode_completion(**fields):
    return API_ROUTES["/v1/completions"].decode(json.dumps({"model": "m", **fields}).encode(), "tenant")


@settings(max_examples=100, deadline=None)
@given(value=JSON_VALUES, chunk_bytes=st.integers(3, 40))
def test_counts_are_exact_for_any_chunk_boundary(value, chunk_bytes):
    document = json.dumps(value, ensure_ascii=False)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(json_size, "_CHUNK_BYTES", chunk_bytes)
        size = measure_json(document.encode())
    values = list_values(value)
    assert size == (len(values), sum(isinstance(value, list | dict) for value in values), "😀" in document)


@pytest.mark.parametrize("path", API_ROUTES)
def test_every_route_rejects_too_many_containers(path):
    with pytest.raises(ApiError, match="more than 400,000 JSON arrays and objects") as error:
        API_ROUTES[path].decode(b'{"user":%s}' % make_array(b"[]", MAX_CONTAINERS), "tenant")
    assert (error.value.info.status, error.value.info.code) == (413, "request_too_large")


@pytest.mark.parametrize("element", [b"0", b'""'])
def test_too_many_scalars_are_rejected(element):
    with pytest.raises(ApiError, match="more than 2,000,000 JSON keys and values"):
        measure_json(make_array(element, MAX_VALUES))


def test_values_below_decoded_depth_do_not_count():
    class Envelope(msgspec.Struct):
        entries: list[msgspec.Raw]

    decoder = BodyDecoder(Envelope, decoded_depth=2)
    array = make_array(b"0", MAX_VALUES)
    assert len(decoder.decode(b'{"entries":[%s]}' % array).entries) == 1
    with pytest.raises(ApiError, match="JSON keys and values"):
        decoder.decode(b'{"entries":%s}' % array)


def test_embedded_documents_count_together_even_after_an_unclosed_string():
    document = make_array(b"[]", MAX_CONTAINERS // 4 * 3).decode()
    check_embedded_json_size([document], "The arguments")
    with pytest.raises(ApiError, match="The arguments"):
        check_embedded_json_size(['"', document, document], "The arguments")


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"prompt": ["a"] * 2048, "logit_bias": LOGIT_BIAS}, "2048 copies of `logit_bias`"),
        ({"prompt": ["a"] * 16, "n": 128, "stop": LONG_STOP_STRINGS}, "2048 copies of `logit_bias`, `stop`"),
        ({"prompt": ["a"] * 2048, "stop_token_ids": list(range(1024))}, "2048 copies"),
        ({"prompt": "a" * 2**21, "n": 128}, "128 copies of the input"),
        ({"prompt": [1] * 100_000, "n": 128}, "128 copies of the input"),
    ],
)
def test_call_is_rejected_when_its_copies_are_too_large(fields, expected_message):
    with pytest.raises(ApiError, match=expected_message) as error:
        decode_completion(**fields)
    assert error.value.info.status == 413


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ["a"] * 2048, "stop": ["\n\n", "END"], "logit_bias": dict.fromkeys(range(20), 1)},
        {"prompt": "a" * 250_000, "n": 128, "logit_bias": LOGIT_BIAS},
    ],
)
def test_call_is_accepted_when_one_factor_is_large(fields):
    assert decode_completion(**fields).inputs
