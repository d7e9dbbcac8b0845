"""Valid requests for every route in API_ROUTES, which `bench/fuzz_decoders.py` mutates."""

from typing import Any

_SCHEMA = {"type": "object", "properties": {"q": {"type": "string", "maxLength": 9}}, "required": ["q"]}
_FUNCTION = {"name": "find", "description": "Finds.", "parameters": _SCHEMA, "strict": True}
_FORMAT = {"type": "json_schema", "name": "answer", "schema": _SCHEMA, "strict": True}
_SAMPLING = {"temperature": 1, "seed": 1, "stop": ["x"], "logit_bias": {"1": 1}, "stop_token_ids": [1], "min_tokens": 1}
_TEXT = {"type": "text", "text": "Hi"}
_DATA_URL = "data:;base64,SGk="

_CHAT = {
    "model": "m",
    "messages": [
        {"role": "system", "content": "Hi", "name": "n"},
        {"role": "user", "content": [_TEXT, {"type": "image_url", "image_url": {"url": _DATA_URL}}]},
        {"role": "user", "content": [{"type": "file", "file": {"file_id": "f", "filename": "f"}}]},
        {"role": "assistant", "reasoning": "r", "tool_calls": [{"function": {"name": "find", "arguments": {"q": 1}}}]},
        {"role": "tool", "tool_call_id": "c", "content": "Hi"},
    ],
    "tools": [{"type": "function", "function": _FUNCTION}],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"name": "find"}]}},
    "response_format": {"type": "json_schema", "json_schema": _FORMAT},
    "chat_template_kwargs": {"a": [1]},
    "stream_options": {"include_usage": True},
    "n": 2,
    **_SAMPLING,
}
_RESPONSES_TOOLS = [
    {"type": "function", **_FUNCTION, "defer_loading": True},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}},
    {"type": "namespace", "name": "space", "description": "d", "tools": [{"type": "function", **_FUNCTION}]},
    {"type": "tool_search", "execution": "client", "parameters": _SCHEMA},
]
_RESPONSES_ITEMS = {
    "model": "m",
    "input": [
        {"role": "user", "content": [_TEXT, {"type": "input_file", "file_data": _DATA_URL}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"type": "reasoning", "summary": [_TEXT], "encrypted_content": "tokenbus1:SGk="},
        {"type": "function_call", "call_id": "c", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [_TEXT]},
        {"type": "custom_tool_call", "call_id": "d", "name": "patch", "input": "a"},
        {"type": "custom_tool_call_output", "call_id": "d", "output": "a"},
        {"type": "tool_search_call", "call_id": "e", "arguments": {"query": "q"}},
        {"type": "tool_search_output", "call_id": "e", "tools": _RESPONSES_TOOLS[:2]},
        {"type": "additional_tools", "tools": _RESPONSES_TOOLS[2:]},
        {"type": "item_reference", "id": "msg_1"},
        {"type": "compaction", "encrypted_content": "tokenbus1:SGk="},
        {"type": "mcp_call", "id": "m", "name": "f", "server_label": "s", "error": {"message": "No"}},
        {"type": "mcp_approval_request", "id": "a", "name": "f", "server_label": "s", "arguments": "{}"},
        {"type": "mcp_approval_response", "approval_request_id": "a", "approve": True},
        {"type": "compaction_trigger"},
    ],
}
_RESPONSES_OPTIONS = {
    "model": "m",
    "input": "Hi",
    "instructions": "Hi",
    "tools": _RESPONSES_TOOLS,
    "tool_choice": {"type": "function", "name": "find"},
    "text": {"format": _FORMAT},
    "reasoning": {"effort": "low", "summary": "auto"},
    "metadata": {"a": "b"},
    "include": ["reasoning.encrypted_content"],
    "client_metadata": {"x-codex-turn-metadata": '{"request_kind":"turn"}'},
    "prompt_cache_options": {"prewarm": False},
    "stream": True,
    **_SAMPLING,
}
_MCP_SERVER = {
    "type": "mcp",
    "server_label": "s",
    "headers": {"a": "b"},
    "authorization": "a",
    "allowed_tools": ["f"],
    "require_approval": {"never": {"tool_names": ["f"]}},
}
_RESPONSES_CONTINUATIONS = [
    {"model": "m", "conversation": {"id": "conv_1"}, "tools": [_MCP_SERVER], "truncation": "auto"},
    {"model": "m", "previous_response_id": "resp_1", "context_management": [{"type": "compaction"}]},
]
_MESSAGES = {
    "model": "m",
    "max_tokens": 9,
    "system": [_TEXT],
    "messages": [
        {"role": "user", "content": [{"type": "image", "source": {"type": "base64", "data": "SGk="}}]},
        {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": [_TEXT]}}]},
        {"role": "user", "content": [{"type": "search_result", "title": "t", "source": "s", "content": [_TEXT]}]},
        {"role": "assistant", "content": [{"type": "thinking", "signature": "tokenbus1:SGk="}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "find", "input": {"q": 1}}]},
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "c",
                    "content": [{"type": "tool_reference", "tool_name": "find"}],
                },
                _TEXT,
            ],
        },
        {"role": "system", "output_config": {"effort": "low"}},
        {"role": "assistant", "content": "It is"},
    ],
    "tools": [{"name": "find", "input_schema": _SCHEMA, "input_examples": [{"q": "a"}], "defer_loading": True}],
    "tool_choice": {"type": "tool", "name": "find"},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"format": _FORMAT},
    "context_management": {"edits": [{"type": "clear_thinking"}]},
}
_RESPONSES = [_RESPONSES_ITEMS, _RESPONSES_OPTIONS]

SEED_REQUESTS: dict[str, list[Any]] = {
    "/v1/responses": _RESPONSES + _RESPONSES_CONTINUATIONS,
    "/v1/responses/input_tokens": _RESPONSES,
    "/v1/responses/compact": _RESPONSES + _RESPONSES_CONTINUATIONS,
    "/v1/chat/completions": [_CHAT],
    "/v1/messages": [_MESSAGES],
    "/v1/messages/count_tokens": [_MESSAGES],
    "/v1/completions": [{"model": "m", "prompt": prompt, "n": 2, **_SAMPLING} for prompt in ("Hi", [[1], [2]])],
    "/v1/embeddings": [{"model": "m", "input": ["a", "b"], "encoding_format": "base64"}],
    "/generate": [{"text": "Hi", "sampling_params": {"n": 2, **_SAMPLING}}, {"input_ids": [1], "return_logprob": True}],
    "/tokenize": [_CHAT, {"prompt": "Hi"}],
    "/detokenize": [{"tokens": [1, 2]}],
}
