"""The postprocess role: converts token ids to response bytes in the client's API format."""

import msgspec
from prometheus_client import Gauge

from tokenbus.apis import embeddings
from tokenbus.bus.leases import LeaseTable
from tokenbus.bus.node import Node
from tokenbus.bus.telemetry import Span
from tokenbus.schemas.bus_messages import (
    BusMessage,
    EmbedResult,
    LeaseRenewal,
    OutputChunk,
    PostprocessParams,
    StreamHeader,
    TokenChunk,
)
from tokenbus.schemas.errors import make_unavailable_error
from tokenbus.schemas.request import RequestParams
from tokenbus.schemas.settings import Settings
from tokenbus.schemas.stored.tokens import Usage
from tokenbus.workers.errors import to_error_info
from tokenbus.workers.loaded_models import LoadedModels
from tokenbus.workers.postprocess.detokenizer import Detokenizer
from tokenbus.workers.postprocess.output_processor import OutputProcessor

_decode_postprocess_params = msgspec.msgpack.Decoder(PostprocessParams).decode

ACTIVE_STREAMS = Gauge("tokenbus_postprocess_streams", "Generations that are being parsed")


class PostprocessWorker:
    def __init__(self, node: Node, settings: Settings) -> None:
        self._node = node
        self._detokenizers = LoadedModels(node, Detokenizer)
        self._leases = LeaseTable[OutputProcessor](
            node, lambda processor: self._end_stream(processor.attempt.attempt_id)
        )
        self._spans_by_attempt_id: dict[str, Span] = {}
        ACTIVE_STREAMS.set_function(lambda: len(self._leases.active_work))

    @property
    def is_idle(self) -> bool:
        """Whether no attempt is active or pending. Before its first token, only lease renewals announce an attempt."""
        return not self._leases.active_work and not self._leases.has_pending_work

    def handle_message(self, message: BusMessage) -> None:
        if isinstance(message, TokenChunk):
            if message.header:
                self._start_stream(message.header)
            if processor := self._leases.active_work.get(message.key):
                self._process_token_chunk(processor, message)
        elif isinstance(message, EmbedResult):
            self._send_embedding(message)
        elif isinstance(message, LeaseRenewal):
            self._leases.renew_leases(message)

    def _send_embedding(self, result: EmbedResult) -> None:
        """Encode `result` as a response body, and send it to the coordinator as the attempt's only chunk."""
        header = result.header
        usage = Usage(input_tokens=header.prompt_tokens)
        params = msgspec.msgpack.decode(header.postprocess_params, type=RequestParams)
        response_body = embeddings.encode_body(params, result.vector, usage)
        self._node.send_message(header.attempt.coordinator, OutputChunk(result.key, data=response_body, usage=usage))

    def _start_stream(self, header: StreamHeader) -> None:
        """Create the output processor for `header.attempt`, unless its lease is no longer valid."""
        attempt = header.attempt
        try:
            if not self._leases.is_lease_valid(attempt):
                return
            detokenizer = self._detokenizers[attempt.model_id]
            postprocess_params = _decode_postprocess_params(header.postprocess_params)
            self._leases.add_work(OutputProcessor(detokenizer, header, postprocess_params))
            span = self._node.telemetry.start_span("postprocess", attempt.traceparent, attempt.attempt_id)
            self._spans_by_attempt_id[attempt.attempt_id] = span
        except Exception as error:
            self._node.send_error(attempt, to_error_info(error, attempt.attempt_id))

    def _end_stream(self, attempt_id: str) -> None:
        self._leases.active_work.pop(attempt_id, None)
        self._spans_by_attempt_id.pop(attempt_id).end()

    def _process_token_chunk(self, processor: OutputProcessor, chunk: TokenChunk) -> None:
        """Feed `chunk` to `processor`, and send the resulting output or error to the coordinator."""
        try:
            if chunk.index != processor.token_chunk_count:
                raise make_unavailable_error(
                    f"Token chunk lost: expected index {processor.token_chunk_count}, got {chunk.index}."
                )
            output_chunk = processor.process_tokens(chunk.token_ids, chunk.finish_reason, chunk.logprobs)
        except Exception as error:
            self._end_stream(chunk.key)
            self._node.send_error(processor.attempt, to_error_info(error, chunk.key))
            return
        if output_chunk:
            self._node.send_message(processor.attempt.coordinator, output_chunk)
            if output_chunk.usage:  # Only the last chunk has usage.
                self._end_stream(chunk.key)
