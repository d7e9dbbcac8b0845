"""Runs the individual steps of an agent loop: token counts and model calls."""

import itertools
import time

from msgspec.structs import replace

from tokenbus.apis.step_events import decode_step_events
from tokenbus.coordinator.coordinator import Coordinator
from tokenbus.coordinator.output_stream import forward_output, read_body
from tokenbus.coordinator.request_state import RequestState, RunOptions
from tokenbus.schemas.encoder_options import StepOptions, TokenCountOptions
from tokenbus.schemas.events import GenerationResult, StepFinished
from tokenbus.schemas.request import ChatInput, InferenceRequest, RequestParams
from tokenbus.schemas.stored.tokens import Usage
from tokenbus.service.agent_output import AgentOutput
from tokenbus.service.step_journal import StepJournal


class StepRunner:
    def __init__(
        self, coordinator: Coordinator, params: RequestParams, *, options: RunOptions, journal: StepJournal | None
    ) -> None:
        """With a `journal`, each step's result is durable before it is returned."""
        self.params = params
        self.usage = Usage()
        self._coordinator = coordinator
        self._options = options
        self._journal = journal
        self._model_call_count = 0
        # A rerun must not reuse the attempt ids of an earlier run.
        self._step_ids = itertools.count(time.time_ns() // 1000 if journal else 0)

    async def count_prompt_tokens(self, chat_input: ChatInput) -> int:
        """Return the length of the untruncated prompt. Raise any error that rendering `chat_input` causes."""
        params = replace(self.params, encoder_options=TokenCountOptions(), stream=False, include_final_response=False)
        state = self._start_request(InferenceRequest(params, replace(chat_input, truncation=None)), engine_url=None)
        await read_body(state)
        assert state.resume_state.prompt_usage
        return state.resume_state.prompt_usage.input_tokens

    async def call_model(
        self, chat_input: ChatInput, params: RequestParams, output: AgentOutput | None = None
    ) -> GenerationResult:
        """Generate one turn. If `output` is given, the turn's parts are written to it."""
        self._model_call_count += 1
        # With a journal, no event is sent until the step's result is durable.
        is_streamed = output is not None and self.params.stream and self._journal is None
        result = await self._journal.replay_model_call() if self._journal else None
        if result is None:
            params = replace(
                params,
                encoder_options=StepOptions(),
                stream=is_streamed,
                include_final_response=False,
                model_call_number=self._model_call_count,
            )
            result = await self._generate(InferenceRequest(params, chat_input), output)
            if self._journal:
                await self._journal.record_model_call(result)
        self.usage += result.usage
        if output and not is_streamed:
            for part in result.parts:
                output.write_finished_part(part)
        return result

    async def _generate(self, request: InferenceRequest, output: AgentOutput | None) -> GenerationResult:
        results: list[GenerationResult] = []

        async def handle_events(data: bytes, is_last: bool) -> None:
            for event in decode_step_events(data):
                if isinstance(event, StepFinished):
                    results.append(event.result)
                elif output:
                    output.write_part_event(event)
            if output and not is_last:
                await output.flush_events()

        await forward_output(self._start_request(request, self._options.engine_url), handle_events)
        return results[0]

    def _start_request(self, request: InferenceRequest, engine_url: str | None) -> RequestState:
        options = RunOptions(traceparent=self._options.traceparent, engine_url=engine_url, step_id=next(self._step_ids))
        return self._coordinator.start_request(request, options)
