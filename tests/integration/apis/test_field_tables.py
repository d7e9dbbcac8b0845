"""The field tables in the docs match the body structs, and the structs cover the SDKs' request types."""

import re
from pathlib import Path
from typing import TypeAliasType, get_args, get_type_hints

import msgspec
import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_message_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params

from tests.support.messages import USER_MESSAGES
from tokenbus.apis.completions.sglang import SglangSamplingParams
from tokenbus.apis.decoding import IGNORED_META, Unsupported, UnsupportedUnlessTrue
from tokenbus.apis.registry import API_ROUTES

API_DOCS_DIRECTORY = Path(__file__).parents[3] / "docs" / "api"
PATHS_WITHOUT_OWN_TABLE = ("/v1/messages/count_tokens", "/v1/responses/compact")
BODY_TYPES_BY_PATH = {path: api.body_type for path, api in API_ROUTES.items() if path not in PATHS_WITHOUT_OWN_TABLE}
STRUCTS_BY_HEADING = BODY_TYPES_BY_PATH | {"sampling_params": SglangSamplingParams}
SDK_TYPES = [
    ("/v1/responses", response_create_params.ResponseCreateParamsStreaming),
    ("/v1/responses/input_tokens", input_token_count_params.InputTokenCountParams),
    ("/v1/chat/completions", chat_params.CompletionCreateParamsStreaming),
    ("/v1/completions", completion_create_params.CompletionCreateParamsStreaming),
    ("/v1/embeddings", embedding_create_params.EmbeddingCreateParams),
    ("/v1/messages", message_create_params.MessageCreateParamsStreaming),
    ("/v1/messages", beta_message_params.MessageCreateParamsStreaming),
    ("/v1/messages/count_tokens", message_count_tokens_params.MessageCountTokensParams),
]
HEADER_FIELDS = {"betas"}  # SDK parameters that are sent as HTTP headers, not in the body.


def read_documented_statuses(heading):
    """Return the sorted (field name, support status) pairs in the docs table under `heading`."""
    docs_text = "".join(page.read_text() for page in API_DOCS_DIRECTORY.glob("*.md"))
    (section,) = [text for text in re.split(r"(?m)^#+ ", docs_text) if text.startswith(f"`{heading}`\n")]
    rows = re.findall(r"(?m)^\| (`.*?`) \| (.*?) \|", section)
    return sorted((name.strip("`"), status) for names, status in rows for name in names.split(", "))


def resolve_alias(hint):
    return resolve_alias(hint.__value__) if isinstance(hint, TypeAliasType) else hint


def find_structs(hint):
    hint = resolve_alias(hint)
    if isinstance(hint, type) and issubclass(hint, msgspec.Struct):
        return [hint]
    return [struct for nested in get_args(hint) for struct in find_structs(nested)]


def get_field_statuses(struct, outer=()):
    """Return (name, support status) for each field of `struct`, and for nested fields that are not honoured.

    Nested fields have dotted names. `outer` lists the enclosing structs, which stops recursion on cyclic types.
    """
    statuses = set()
    for name, hint in get_type_hints(struct, include_extras=True).items():
        status_if_accepted = "no effect" if IGNORED_META in get_args(resolve_alias(hint)) else "honoured"
        statuses.add((name, "refused" if hint in (Unsupported, UnsupportedUnlessTrue) else status_if_accepted))
        for nested in set(find_structs(hint)) - {*outer, *STRUCTS_BY_HEADING.values()}:
            statuses |= {
                (f"{name}.{key}", status)
                for key, status in get_field_statuses(nested, (*outer, nested))
                if status != "honoured"
            }
    return statuses


@pytest.mark.parametrize("heading", STRUCTS_BY_HEADING)
def test_docs_table_lists_support_status_of_every_field(heading):
    struct = STRUCTS_BY_HEADING[heading]
    inherited_statuses = (
        get_field_statuses(struct.__base__) if struct.__base__ in STRUCTS_BY_HEADING.values() else set()
    )
    assert read_documented_statuses(heading) == sorted(get_field_statuses(struct) - inherited_statuses)


@pytest.mark.parametrize(("path", "sdk_params_type"), SDK_TYPES)
def test_body_struct_declares_every_sdk_field(path, sdk_params_type):
    sdk_fields = sdk_params_type.__annotations__.keys() - HEADER_FIELDS
    declared_fields = set(API_ROUTES[path].body_type.__struct_fields__)
    assert sdk_fields - declared_fields == set()


@pytest.mark.parametrize("path", BODY_TYPES_BY_PATH)
def test_unsupported_field_is_rejected_by_name(post, path):
    required_fields = {"/v1/completions": {"prompt": "Hi"}}.get(path, {"messages": USER_MESSAGES, "input": "Hi"})
    for name, status in read_documented_statuses(path):
        if status == "refused":
            outer, _, nested = name.partition(".")
            value = {nested: "on"} if nested else "on"
            response = post(
                path, **required_fields | {outer: [USER_MESSAGES[0] | value] if outer == "messages" else value}
            )
            assert response.status_code == 400, name
            assert re.fullmatch(rf"`{outer}\S*{nested}` is not supported\.", response.json()["error"]["message"])
