"""Inputs of the kinds that `bench/fuzz_decoders.py` has found. Each must be rejected with an ApiError."""

import json

import pytest

from bench.fuzz_decoders import run_decoder
from bench.support.fuzz_requests import SEED_REQUESTS
from tests.support.api_variants import MESSAGES_PATH, RESPONSES_PATH
from tokenbus.apis.registry import API_ROUTES

NESTED_BLOCKS = b'[{"type":"search_result","content":' * 600 + b'"a"' + b"}]" * 600
FINDINGS = {
    "schema-encoding": (RESPONSES_PATH, b'"input":"a","tools":[{"name":"f","parameters":{"title":"\xff"}}]'),
    "search-schema-encoding": (
        RESPONSES_PATH,
        b'"input":"a","tools":[{"type":"tool_search","execution":"client","parameters":{"title":"\xff"}}]',
    ),
    "key-encoding": (RESPONSES_PATH, b'"previous_response_id":"resp_1","\xc6":1'),
    "nested-blocks": (MESSAGES_PATH, b'"messages":[{"role":"user","content":%b}]' % NESTED_BLOCKS),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_finding_is_rejected(name):
    path, members = FINDINGS[name]
    assert not run_decoder(path, b'{"model":"m",%b}' % members)


def test_every_route_has_valid_seed_requests():
    assert all(
        run_decoder(path, json.dumps(request).encode()) for path in API_ROUTES for request in SEED_REQUESTS[path]
    )
