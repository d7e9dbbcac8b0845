"""Makes Codex compact its history when a prompt exceeds the context length.

No error does that reliably. After `context_length_exceeded`, Codex takes its prompt's length to be the context length
minus the usage of the whole session, which is zero late in a session, so it never compacts and every turn fails.
A completed response with `end_turn: false`, whose usage fills the context, makes it compact and continue the turn.
"""

import contextlib

import msgspec
from msgspec.structs import replace

from tokenbus.apis.responses.body import ResponsesBody
from tokenbus.apis.responses.encoder import ResponsesEncoder, convert_part_to_item
from tokenbus.schemas.bus_messages import FinalResponse, OutputChunk, PreprocessRequest
from tokenbus.schemas.encoder_options import ResponsesOptions
from tokenbus.schemas.events import GenerationResult, OutputPart
from tokenbus.schemas.request import ChatInput
from tokenbus.schemas.stored.items import Item, Message, ToolCallItem
from tokenbus.schemas.stored.tokens import Usage

OVERFLOW_NOTICE = "[The context is full. The conversation must be compacted before it can continue.]"


class _TurnMetadata(msgspec.Struct):
    request_kind: str | None = None


def is_codex_turn(body: ResponsesBody) -> bool:
    """Return False for Codex's own compaction requests, which need the error to drop their oldest items."""
    if body.stream and not body.background and body.client_metadata and body.client_metadata.codex_turn:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(body.client_metadata.codex_turn, type=_TurnMetadata).request_kind == "turn"
    return False


def build_overflow_response(message: PreprocessRequest, context_length: int) -> OutputChunk | None:
    """Return the response that replaces the overflow error of `message`, or None if the client gets the error."""
    params = message.request.params
    options = params.encoder_options
    chat_input = message.request.input
    if not (isinstance(options, ResponsesOptions) and options.is_codex_turn and isinstance(chat_input, ChatInput)):
        return None
    if message.resume_state.prompt_usage or not _can_compaction_help(chat_input.items):
        return None
    encoder = ResponsesEncoder(params, options)
    encoder.sequence_number = message.resume_state.sequence_number
    usage = Usage(input_tokens=context_length)
    part = OutputPart(index=0, kind="text")
    encoder.start_stream(usage)
    encoder.start_part(part)
    part.text_chunks.append(OVERFLOW_NOTICE)
    encoder.write_delta(part, OVERFLOW_NOTICE, [])
    encoder.end_part(part)
    result = GenerationResult([part], "stop", usage)
    body = encoder.encode_body(result).removesuffix(b"}") + b',"end_turn":false}'
    encoder.end_stream(result, body)
    chunk = OutputChunk(
        message.key, data=encoder.drain_buffer(), sequence_number=encoder.sequence_number, usage=Usage()
    )
    if params.include_final_response:
        return replace(chunk, final_response=FinalResponse([convert_part_to_item(part, params.id)], body, []))
    return chunk


def _can_compaction_help(items: list[Item]) -> bool:
    """Return False if `items` have no output, as after a compaction, or if Codex has ignored the last notice.

    Codex would otherwise repeat the request forever.
    """
    for item in reversed(items):
        if isinstance(item, ToolCallItem):
            return True
        if isinstance(item, Message) and item.role == "assistant":
            return item.content != OVERFLOW_NOTICE
    return False
