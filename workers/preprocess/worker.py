"""The preprocess role: loads history, validates content, builds the prompt and sends it to dispatch."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from prometheus_client import Summary

from tokenbus.apis.responses.codex_overflow import build_overflow_response
from tokenbus.bus.node import Node
from tokenbus.schemas.bus_messages import BusMessage, OutputChunk, PreprocessRequest
from tokenbus.schemas.errors import ApiError, ErrorInfo
from tokenbus.schemas.request import ChatInput, RawPrompt
from tokenbus.schemas.settings import Settings
from tokenbus.workers.errors import to_error_info
from tokenbus.workers.loaded_models import LoadedModels
from tokenbus.workers.preprocess.cost import MEMORY_BYTES_PER_CHARACTER, estimate_size, estimate_work
from tokenbus.workers.preprocess.input_resolver import InputResolver, LoadedInput
from tokenbus.workers.preprocess.prompt_builder import PromptBuilder, ResolvedInput
from tokenbus.workers.preprocess.request_builder import NextMessage, build_next_message, prepare_prompt
from tokenbus.workers.preprocess.work_budget import WorkBudget

# More work runs in a thread, so that it delays neither other requests nor heartbeats.
_MAX_EVENT_LOOP_CHARACTERS = 1_000_000
_THREAD_COUNT = 2  # Each thread competes with the event loop for the GIL.
_BUDGET_BYTES = 384 * 2**20
_TENANT_BUDGET_BYTES = 256 * 2**20

PREPROCESS_SECONDS = Summary("tokenbus_preprocess_seconds", "Time to load history, render and tokenize")


class PreprocessWorker:
    def __init__(self, node: Node, settings: Settings) -> None:
        self._node = node
        self._prompt_builders = LoadedModels(node, PromptBuilder)
        self._input_resolver = InputResolver(node.connection)
        self._budget = WorkBudget(_BUDGET_BYTES, _TENANT_BUDGET_BYTES)
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "preprocess")
        self._active_group_count = 0
        # By request id: the latest group of choices that share an input, while its prompt is being prepared.
        self._open_groups: dict[str, list[PreprocessRequest]] = {}

    @property
    def is_idle(self) -> bool:
        return self._active_group_count == 0

    def handle_message(self, message: BusMessage) -> None:
        if not isinstance(message, PreprocessRequest):
            return
        params = message.request.params
        group = self._open_groups.get(params.id)
        if group and _has_same_prompt(group[0], message):
            group.append(message)
            return
        group = [message]
        if params.child_count > 1:
            self._open_groups[params.id] = group
        self._active_group_count += 1
        self._node.connection.start_task(self._preprocess_group(group))

    async def _preprocess_group(self, group: list[PreprocessRequest]) -> None:
        """Prepare the prompt that the requests of `group` share, and send a message or an error for each."""
        message = group[0]
        span = self._node.telemetry.start_span("preprocess", message.attempt.traceparent, message.key)
        start_time = time.perf_counter()
        try:
            await self._prepare_and_send(group)
        except Exception as error:
            error_info = to_error_info(error, message.key)
            for unsent_message in group:
                self._send_error(unsent_message, error_info)
        finally:
            if self._open_groups.get(message.request.params.id) is group:
                del self._open_groups[message.request.params.id]
            self._active_group_count -= 1
            PREPROCESS_SECONDS.observe(time.perf_counter() - start_time)
            span.end()

    async def _prepare_and_send(self, group: list[PreprocessRequest]) -> None:
        """Remove each request from `group` once its message is sent. Requests may join `group` meanwhile."""
        message = group[0]
        params = message.request.params
        request_input = message.request.input
        builder = self._prompt_builders[message.attempt.model_id]
        prompt_input: ResolvedInput | RawPrompt
        loaded_input: LoadedInput | None = None
        if isinstance(request_input, ChatInput):
            loaded_input = await self._input_resolver.load_input(message, request_input)
            prompt_input = loaded_input.resolved_input
        else:
            prompt_input = request_input
        size = estimate_size(prompt_input)
        has_attachments = loaded_input is not None and loaded_input.stored_files is not None
        if not has_attachments and estimate_work(prompt_input, size) <= _MAX_EVENT_LOOP_CHARACTERS:
            # Nothing is awaited from here on, so only one such prompt is in memory at a time.
            prepared = prepare_prompt(builder, params, prompt_input)
            while group:
                self._send_next_message(group, build_next_message(builder, group[0], prepared))
            return
        size += loaded_input.file_bytes if loaded_input else 0
        async with self._budget.reserve(params.tenant, size * MEMORY_BYTES_PER_CHARACTER):
            estimates: list[int] = []
            if loaded_input:
                prompt_input, estimates = await self._input_resolver.read_attachments(
                    loaded_input, builder.supports_vision
                )
            work = estimate_work(prompt_input, estimate_size(prompt_input))
            prepared = await self._run_work(work, partial(prepare_prompt, builder, params, prompt_input, estimates))
            while group:
                build_message = partial(build_next_message, builder, group[0], prepared)
                self._send_next_message(group, await self._run_work(prepared.prompt.token_count, build_message))

    async def _run_work[T](self, character_count: int, function: Callable[[], T]) -> T:
        if character_count <= _MAX_EVENT_LOOP_CHARACTERS:
            return function()
        return await asyncio.get_running_loop().run_in_executor(self._executor, function)

    def _send_error(self, message: PreprocessRequest, error_info: ErrorInfo) -> None:
        if error_info.code == "context_length_exceeded":
            with contextlib.suppress(ApiError):  # The model may have been replaced meanwhile.
                context_length = self._prompt_builders[message.attempt.model_id].model.context_length
                if chunk := build_overflow_response(message, context_length):
                    self._node.send_message(message.attempt.coordinator, chunk)
                    return
        self._node.send_error(message.attempt, error_info)

    def _send_next_message(self, group: list[PreprocessRequest], next_message: NextMessage) -> None:
        """Send `next_message` for the first request of `group`, and remove that request."""
        attempt = group[0].attempt
        recipient = attempt.coordinator if isinstance(next_message, OutputChunk) else attempt.dispatcher
        self._node.send_message(recipient, next_message)
        del group[0]


def _has_same_prompt(first: PreprocessRequest, second: PreprocessRequest) -> bool:
    return first.attempt.model_id == second.attempt.model_id and first.request.input == second.request.input
