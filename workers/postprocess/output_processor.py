"""Converts one attempt's token ids to output chunks: detokenizes, parses, and encodes for the client's API."""

from codecs import utf_8_decode
from collections.abc import Sequence

from msgspec.structs import replace

from tokenbus.apis.registry import create_encoder
from tokenbus.apis.responses.encoder import convert_part_to_item
from tokenbus.formats.parser import OutputParser
from tokenbus.schemas.bus_messages import FinalResponse, OutputChunk, PostprocessParams, StreamHeader
from tokenbus.schemas.events import EngineFinishReason, GenerationResult
from tokenbus.schemas.stored.journals import FinishReason
from tokenbus.schemas.stored.tokens import SampledTokens, TokenizedText, TokenLogprobs, Usage
from tokenbus.workers.postprocess.detokenizer import Detokenizer
from tokenbus.workers.postprocess.part_builder import PartBuilder


class OutputProcessor:
    def __init__(self, detokenizer: Detokenizer, header: StreamHeader, postprocess_params: PostprocessParams) -> None:
        params = postprocess_params.params
        parser_config = postprocess_params.parser_config
        resume_state = postprocess_params.resume_state
        compiled_format = detokenizer.get_compiled_format(parser_config.family, parser_config.reasoning_format)
        stop_ids = params.sampling.get_stop_ids(detokenizer.model.eos_ids)

        self.attempt = header.attempt
        self.token_chunk_count = 0
        self._params = params
        self._postprocess_params = postprocess_params
        self._detokenizer = detokenizer
        self._get_token_bytes = detokenizer.token_bytes.__getitem__
        # The parser receives a marker token such as <think> as one sentinel character, and a stop token as no text.
        self._replacements_by_id = compiled_format.markers.sentinels_by_id | dict.fromkeys(stop_ids, "")
        # If usage or logprobs depend on the text, tokens are parsed one at a time, so chunking has no effect.
        self._parses_single_tokens = (
            bool(params.stop) or compiled_format.has_text_reasoning_markers or params.sampling.logprobs is not None
        )
        self._encoder = create_encoder(params)
        self._part_builder = PartBuilder(params, parser_config, self._encoder if params.stream else None)
        self._parser = OutputParser(compiled_format, parser_config, self._part_builder)
        self._incomplete_utf8 = b""
        self._token_ids = list(resume_state.token_ids)
        self._sent_token_count = len(self._token_ids)
        self._unsent_logprobs: list[TokenLogprobs] = []
        self._output_chunk_count = 0

        self._prompt_usage = resume_state.prompt_usage or Usage(header.prompt_tokens, header.cached_tokens)
        self._usage = Usage(self._prompt_usage.input_tokens, self._prompt_usage.cached_tokens)
        self._encoder.sequence_number = resume_state.sequence_number
        if params.stream:
            self._encoder.start_stream(self._prompt_usage)
        if resume_state.prompt_usage:
            # Replay the earlier attempts' tokens to restore the state. The client already has the resulting events.
            self._consume_tokens(resume_state.token_ids, resume_state.logprobs)
            self._part_builder.flush_delta()
            self._encoder.drain_buffer()
            self._encoder.sequence_number = resume_state.sequence_number
        self._opening_length = len(self._encoder.buffer)  # Of the events that depend on no token.

    def process_tokens(
        self, token_ids: list[int], finish_reason: EngineFinishReason | None, logprobs: Sequence[TokenLogprobs] = ()
    ) -> OutputChunk | None:
        """Process the next `token_ids`. Return a chunk for the coordinator, or None if there is nothing to send."""
        self.token_chunk_count += 1
        consumed_count = self._consume_tokens(token_ids, logprobs)
        self._token_ids += token_ids[:consumed_count]
        self._unsent_logprobs += logprobs
        if finish_reason or self._part_builder.stop_string is not None:
            return self._build_final_chunk(finish_reason)
        self._part_builder.flush_delta()
        if not self._encoder.buffer and not self.attempt.sends_checkpoints:
            return None
        if not self._output_chunk_count and 0 < len(self._encoder.buffer) == self._opening_length:
            return self._build_opening_chunk()
        return self._build_chunk(self._encoder.drain_buffer())

    def _consume_tokens(self, token_ids: list[int], logprobs: Sequence[TokenLogprobs]) -> int:
        """Decode and parse `token_ids` up to the first stop string, and return the number of tokens consumed."""
        if not self._parses_single_tokens and self._replacements_by_id.keys().isdisjoint(token_ids):
            self._parse_text(self._decode_tokens(token_ids), len(token_ids))
            return len(token_ids)
        start_index = 0  # Of the first token that is not parsed yet.
        for end_index, token_id in enumerate(token_ids, 1):
            replacement = self._replacements_by_id.get(token_id)
            if replacement is not None:
                preceding_ids = token_ids[start_index : end_index - 1]
                self._parse_text(self._decode_tokens(preceding_ids, is_final=True), end_index - 1 - start_index)
                self._parse_text(replacement, token_count=1)
            elif self._parses_single_tokens or end_index == len(token_ids):
                if logprobs:
                    logprob = self._detokenizer.decode_logprob(token_id, logprobs[start_index])
                    self._part_builder.pending_logprobs.append(logprob)
                self._parse_text(self._decode_tokens(token_ids[start_index:end_index]), end_index - start_index)
            else:
                continue
            start_index = end_index
            if self._part_builder.stop_string is not None:
                break
        return start_index

    def _decode_tokens(self, token_ids: list[int], is_final: bool = False) -> str:
        """Return the text of `token_ids`. An incomplete last character is buffered, or is U+FFFD if `is_final`."""
        data = self._incomplete_utf8 + b"".join(map(self._get_token_bytes, token_ids))
        text, decoded_byte_count = utf_8_decode(data, "replace", is_final)
        self._incomplete_utf8 = data[decoded_byte_count:]
        return text

    def _parse_text(self, text: str, token_count: int) -> None:
        """Parse `text`, and add the `token_count` tokens that it was decoded from to the usage."""
        was_in_reasoning = self._parser.output.in_reasoning
        if text:
            self._parser.feed_text(text)
        self._usage.output_tokens += token_count
        if was_in_reasoning or self._parser.output.in_reasoning:
            self._usage.reasoning_tokens += token_count

    def _build_final_chunk(self, engine_finish_reason: EngineFinishReason | None) -> OutputChunk:
        """End the output. `engine_finish_reason` is None if a stop string matched while the engine was running."""
        params = self._params
        part_builder = self._part_builder
        self._parse_text(self._decode_tokens([], is_final=True), token_count=0)
        self._parser.end_input(is_truncated=engine_finish_reason == "length")
        finish_reason: FinishReason = "stop_string"
        if engine_finish_reason and part_builder.stop_string is None:
            finish_reason = engine_finish_reason
        part_builder.end_output(is_truncated=finish_reason == "length")
        sampled_tokens = SampledTokens(
            ids=self._token_ids,
            tokenizer_digest=self._detokenizer.model.tokenizer_digest,
            prompt_characters=self._postprocess_params.prompt_characters,
        )
        result = GenerationResult(
            parts=part_builder.parts,
            finish_reason=finish_reason,
            usage=self._usage,
            stop_string=part_builder.stop_string,
            sampled_tokens=sampled_tokens,
        )
        if prompt := self._postprocess_params.prompt:
            output_text = self._detokenizer.tokenizer.decode(self._token_ids, skip_special_tokens=False)
            result.model_calls = [(prompt, TokenizedText(output_text, self._token_ids))]
        response_body = self._encoder.encode_body(result)
        if params.stream:
            self._encoder.end_stream(result, response_body)
        final_response = None
        if params.include_final_response:
            output_items = [convert_part_to_item(part, params.id) for part in result.parts]
            final_response = FinalResponse(output_items, response_body, [sampled_tokens])
        chunk = self._build_chunk(self._encoder.drain_buffer() if params.stream else response_body)
        return replace(
            chunk, usage=self._usage, is_engine_running=engine_finish_reason is None, final_response=final_response
        )

    def _build_opening_chunk(self) -> OutputChunk:
        """Return the opening events without tokens: until the client has output, a retry can start again."""
        self._output_chunk_count += 1
        return OutputChunk(
            key=self.attempt.attempt_id,
            data=self._encoder.drain_buffer(),
            sequence_number=self._encoder.sequence_number,
            prompt_usage=self._prompt_usage,
        )

    def _build_chunk(self, data: bytes) -> OutputChunk:
        """Return the next chunk, with the client bytes `data` and the tokens and logprobs since the previous chunk."""
        chunk = OutputChunk(
            key=self.attempt.attempt_id,
            index=self._output_chunk_count,
            data=data,
            token_ids=self._token_ids[self._sent_token_count :],
            sequence_number=self._encoder.sequence_number,
            logprobs=self._unsent_logprobs,
            prompt_usage=None if self._output_chunk_count else self._prompt_usage,
        )
        self._output_chunk_count += 1
        self._sent_token_count = len(self._token_ids)
        self._unsent_logprobs = []
        return chunk
