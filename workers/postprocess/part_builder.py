"""Builds output parts from parsed text, streams them to the API encoder, and ends the output at a stop string."""

from typing import Any

from tokenbus.apis.encoder import Encoder
from tokenbus.formats.string_matcher import StringMatcher
from tokenbus.schemas.bus_messages import ParserConfig
from tokenbus.schemas.events import OutputPart
from tokenbus.schemas.ids import make_call_id
from tokenbus.schemas.request import RequestParams
from tokenbus.schemas.stored.journals import PartKind
from tokenbus.schemas.stored.tokens import Logprob
from tokenbus.workers.postprocess.output_validator import validate_answer, validate_call


class PartBuilder:
    """The parser's `PartSink`. `encoder` is None if the response is not streamed."""

    def __init__(self, params: RequestParams, parser_config: ParserConfig, encoder: Encoder[Any] | None) -> None:
        self.parts: list[OutputPart] = []
        self.stop_string: str | None = None  # The one that matched. All later output is ignored.
        self.pending_logprobs: list[Logprob] = []  # Of tokens whose text has not reached a part yet.
        self._params = params
        self._parser_config = parser_config
        self._stop_matcher = StringMatcher(params.stop) if params.stop else None
        self._encoder = encoder
        self._open_part: OutputPart | None = None
        # How many of the open part's text chunks and logprobs the encoder has received.
        self._sent_chunk_count = 0
        self._sent_logprob_count = 0
        self._partial_stop = ""  # Buffered text that may be the start of a stop string.

    def write_text(self, part_type: PartKind, text: str) -> None:
        """Append `text` to a part of type `part_type`. Stop strings apply only to the type "text"."""
        if self.stop_string is not None:
            return
        if self._stop_matcher and part_type == "text":
            text = self._truncate_at_stop(self._stop_matcher, self._partial_stop + text)
        elif self._partial_stop:
            self._flush_partial_stop()
        if text:
            self._append_text(part_type, text)

    def start_call(self, name: str) -> None:
        """Start a part for a call of the tool `name`, as the model wrote it."""
        if self.stop_string is not None:
            return
        self._flush_partial_stop()
        tool_type, namespace, tool_name = self._parser_config.tool_identities.get(name, ("function", None, name))
        params = self._params
        part_index = len(self.parts)
        call_id = make_call_id(params.id, params.choice_index + params.model_call_number, part_index)
        part = OutputPart(
            index=part_index, kind="call", name=tool_name, call_id=call_id, tool_type=tool_type, namespace=namespace
        )
        self._start_part(part)

    def end_part(self, is_truncated: bool = False) -> None:
        """End the open part, if there is one."""
        if part := self._open_part:
            # A client may run a call as soon as it ends, so it is validated first.
            if part.kind == "call" and not is_truncated:
                validate_call(part, self._parser_config)
            self.flush_delta()
            self._open_part = None
            part.is_truncated = is_truncated
            if self._encoder:
                self._encoder.end_part(part)

    def flush_delta(self) -> None:
        """Write the open part's unsent text and logprobs to the encoder as one delta."""
        part = self._open_part
        if self._encoder and part and len(part.text_chunks) > self._sent_chunk_count:
            text = "".join(part.text_chunks[self._sent_chunk_count :])
            self._encoder.write_delta(part, text, part.logprobs[self._sent_logprob_count :])
            self._sent_chunk_count = len(part.text_chunks)
            self._sent_logprob_count = len(part.logprobs)

    def end_output(self, is_truncated: bool) -> None:
        """End the last part. An output without parts gets one empty text part."""
        self._flush_partial_stop()
        if not is_truncated:
            validate_answer(self.parts, self._parser_config)
        if not self.parts:
            self._start_part(OutputPart(index=0, kind="text"))
        self.end_part(is_truncated)

    def _truncate_at_stop(self, stop_matcher: StringMatcher, text: str) -> str:
        """Return `text` up to the first stop string, which is recorded, or up to a partial match, which is buffered."""
        if match := stop_matcher.search(text):
            self.stop_string = match[0]
            self._partial_stop = ""
            return text[: match.start()]
        partial_offset = stop_matcher.find_partial_match(text)
        self._partial_stop = text[partial_offset:]
        return text[:partial_offset]

    def _flush_partial_stop(self) -> None:
        text = self._partial_stop
        self._partial_stop = ""
        if text:
            self._append_text("text", text)

    def _append_text(self, part_type: PartKind, text: str) -> None:
        part = self._open_part
        if part is None or part.kind != part_type:
            part = OutputPart(len(self.parts), part_type)
            self._start_part(part)
        if self.pending_logprobs:
            self._assign_logprobs(part, text)
        part.text_chunks.append(text)

    def _assign_logprobs(self, part: OutputPart, text: str) -> None:
        """Move the pending logprobs to `part`, which is about to receive `text`. Only text parts have logprobs."""
        logprobs = self.pending_logprobs
        self.pending_logprobs = []
        if part.kind != "text":
            return
        # Tokens before the start of the part, such as the newlines after a marker, belong to no part.
        excess_bytes = sum(len(logprob.data) for logprob in logprobs) - len((text + self._partial_stop).encode())
        while not part.text_chunks and len(logprobs) > 1 and len(logprobs[0].data) <= excess_bytes:
            excess_bytes -= len(logprobs.pop(0).data)
        part.logprobs += logprobs

    def _start_part(self, part: OutputPart) -> None:
        self.end_part()
        self._open_part = part
        self._sent_chunk_count = 0
        self._sent_logprob_count = 0
        self.parts.append(part)
        if self._encoder:
            self._encoder.start_part(part)
