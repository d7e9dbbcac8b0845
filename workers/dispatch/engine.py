"""Tracks one engine's health, model and load."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from hashlib import sha256

import grpc
import msgspec

from tokenbus.bus.connection import Connection
from tokenbus.schemas.ids import generate_id
from tokenbus.schemas.membership import EngineLoad, ModelInfo
from tokenbus.storage import tokenizer_store
from tokenbus.workers.dispatch.client import CALL_TIMEOUT_S, PROBE_ID_PREFIX, EngineClient
from tokenbus.workers.dispatch.engine_errors import AUTHENTICATION_CODES, AUTHENTICATION_PHRASE
from tokenbus.workers.dispatch.progress import ProgressMonitor
from tokenbus.workers.dispatch.sglang import SglangClient
from tokenbus.workers.dispatch.tokenizer_files import TokenizerSource, get_default_sampling, parse_eos_ids
from tokenbus.workers.dispatch.vllm import VllmClient

log = logging.getLogger(__name__)

CLIENT_TYPES: list[type[EngineClient]] = [VllmClient, SglangClient]
HEALTHY_CHECK_INTERVAL_S = 1
UNHEALTHY_CHECK_INTERVAL_S = 0.2
DISCOVERY_RETRY_DELAY_S = 3
MAX_CIRCUIT_OPEN_S = 30
_MODEL_ID_LENGTH = 16
_STALLED_PHRASE = "passes health checks but generates no tokens"


class EngineEndpoint:
    def __init__(
        self,
        url: str,
        *,
        channel: grpc.aio.Channel,
        connection: Connection,
        tokenizer_source: TokenizerSource,
        on_change: Callable[[EngineEndpoint], None],
    ) -> None:
        self.url = url
        self.channel = channel
        self.client = CLIENT_TYPES[0](channel)
        self.model: ModelInfo | None = None  # None while the engine cannot accept requests.
        self.unavailable_reason = ""
        # An unresponsive engine's running requests are lost. One that only reports "not serving" still finishes them.
        self.is_unresponsive = False
        self.capacity = 0  # See EngineInfo.capacity.
        self.running_count = 0
        self.batch_line_count = 0  # Included in running_count.
        self.unobserved_count = 0  # Long requests that are not streamed. Included in running_count.
        self.remote_request_count = 0  # Requests from other dispatch workers.
        self.progress = ProgressMonitor()
        self.connection_id = 0  # Changes whenever the channel connects or disconnects.
        self.verification_time = 0.0  # When the last health check that confirmed `model` started.
        self.circuit_open_until = 0.0
        self._last_failure_time = 0.0
        self._failure_count = 0
        self._connection = connection
        self._tokenizer_source = tokenizer_source
        self._on_change = on_change
        self._tokenizer_upload_epoch = -1  # Connection.epoch at the last upload.
        self._remote_message_count = 0  # Output messages to other dispatch workers. It never decreases.
        self._remote_loads: dict[str, EngineLoad] = {}
        self._discovered_model: ModelInfo | None = None  # The latest, also while the engine is unavailable.
        self._discovered_identity: object = None
        self._discovered_connection_id = -1
        self._is_check_due = asyncio.Event()
        self._next_check_done = asyncio.Event()
        self._probe_task: asyncio.Task[None] | None = None

    @property
    def load(self) -> int:
        return self.running_count + self.remote_request_count

    @property
    def is_verified(self) -> bool:
        """Whether a call now would use the connection on which `model` was discovered."""
        return (
            self._discovered_connection_id == self.connection_id
            and self.channel.get_state() is grpc.ChannelConnectivity.READY
        )

    def update_remote_loads(self, loads: dict[str, EngineLoad]) -> None:
        """`loads` has the latest report of each other dispatch worker, by name."""
        self.remote_request_count = sum(load.interactive_count + load.batch_count for load in loads.values())
        for name, load in loads.items():
            self._remote_message_count += max(0, load.message_count - self._remote_loads.get(name, load).message_count)
        self._remote_loads = loads

    async def wait_for_health_check(self) -> None:
        """Wait for a health check that starts after this call."""
        self._is_check_due.set()
        await self._next_check_done.wait()

    async def has_crashed_since(self, connection_id: int) -> bool:
        """Return whether the engine has lost the connection `connection_id`, or no longer passes its health check."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.wait_for_health_check(), CALL_TIMEOUT_S)
        return self.model is None or self.connection_id != connection_id

    def check_progress(self, *, longest_prompt_tokens: int, has_alternative: bool) -> None:
        """Advance `progress` by one tick, and act on its state. See ProgressMonitor.record_tick."""
        previous_state = self.progress.state
        self.progress.record_tick(
            message_count=self.client.received_message_count + self._remote_message_count,
            longest_prompt_tokens=longest_prompt_tokens,
            has_alternative=has_alternative,
        )
        state = self.progress.state
        if state != "ok" and (self._probe_task is None or self._probe_task.done()):
            self._probe_task = self._connection.start_task(self._probe_for_progress())
        if state == "suspect" and previous_state != state:
            log.warning("The engine at %s has generated no tokens recently. Other engines are preferred.", self.url)
        elif state == "stalled" and previous_state != state:
            self._set_state(None, _STALLED_PHRASE, is_unresponsive=True)

    async def _probe_for_progress(self) -> None:
        await self.send_probe()

    async def send_probe(self) -> bool:
        """Return whether the engine has answered a request for one token. It has no timeout."""
        is_embedding = bool(self._discovered_model and self._discovered_model.is_embedding)
        try:
            await self.client.send_probe(generate_id(PROBE_ID_PREFIX), is_embedding=is_embedding)
        except grpc.aio.AioRpcError as error:
            # An engine that rejects the probe cannot be judged by it.
            if error.code() not in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED):
                return False
        self.client.received_message_count += 1
        return True

    def record_result(self, start_time: float, has_failed: bool) -> None:
        """Update the circuit breaker with the result of a request that started at `start_time`.

        An engine that passes health checks but fails requests is avoided, with exponential backoff.
        """
        if not has_failed:
            if start_time > self._last_failure_time:  # A request that predates the failure is no evidence of recovery.
                self._failure_count = 0
                self.circuit_open_until = 0
        elif (now := time.monotonic()) >= self.circuit_open_until:
            self.circuit_open_until = now + min(2**self._failure_count, MAX_CIRCUIT_OPEN_S)
            self._failure_count += 1
            self._last_failure_time = now

    async def close(self) -> None:
        if self._probe_task:
            self._probe_task.cancel()
        await self.channel.close()

    async def monitor_health(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_connection())
            while True:
                check_done = self._next_check_done
                self._next_check_done = asyncio.Event()
                self._is_check_due.clear()
                delay_s = await self._check_health()
                check_done.set()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._is_check_due.wait(), delay_s)

    async def _watch_connection(self) -> None:
        """gRPC reconnects without an error, and the new connection may lead to another engine."""
        while True:
            state = self.channel.get_state()
            await self.channel.wait_for_state_change(state)
            self.connection_id += 1
            if state is grpc.ChannelConnectivity.READY:
                self._is_check_due.set()

    async def _check_health(self) -> float:
        """Update the engine's state, and return the delay in seconds before the next check."""
        previous_message_count = self.client.received_message_count
        try:
            await self._query_engine()
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                self._set_state(None, "implements no supported gRPC protocol")
            elif error.code() in AUTHENTICATION_CODES:
                self._set_state(None, AUTHENTICATION_PHRASE)
            elif self.client.received_message_count == previous_message_count:  # If tokens arrived, it is only busy.
                self._set_state(None, "does not answer", is_unresponsive=True)
        except Exception as error:  # One engine's invalid model files must not affect the other engines.
            cause = str(error) or type(error).__name__
            if self.model and self.is_verified:
                log.warning("cannot upload the tokenizer of the engine at %s again, retrying: %s", self.url, cause)
            else:
                self._set_state(None, f"cannot be used: {cause}")
            return DISCOVERY_RETRY_DELAY_S
        return HEALTHY_CHECK_INTERVAL_S if self.model else UNHEALTHY_CHECK_INTERVAL_S

    async def _query_engine(self) -> None:
        """Run a health check and verify the model. On UNIMPLEMENTED, try the other client types."""
        for remaining_type_count in reversed(range(len(CLIENT_TYPES))):
            try:
                if await self.client.is_serving():
                    await self._verify_model()
                else:
                    self._set_state(None, "is not serving yet")
                return
            except grpc.aio.AioRpcError as error:
                if error.code() != grpc.StatusCode.UNIMPLEMENTED or not remaining_type_count:
                    raise
                type_index = CLIENT_TYPES.index(type(self.client))
                self.client = CLIENT_TYPES[type_index - 1](self.channel)  # Index -1 wraps around to the last type.

    async def _verify_model(self) -> None:
        """Discover the model again if the engine may have changed, or the broker may have lost the tokenizer."""
        start_time = time.monotonic()
        connection_id = self.connection_id
        # Behind an HTTP/2 proxy, the engine can change while the connection stays.
        if (identity := await self.client.fetch_identity()) != self._discovered_identity:
            self._discovered_connection_id = -1
        is_same_engine = connection_id == self._discovered_connection_id
        if is_same_engine and self.progress.state == "stalled":
            self._set_state(None, _STALLED_PHRASE, is_unresponsive=True)
            return
        if not is_same_engine or self.model is None or self._tokenizer_upload_epoch != self._connection.epoch:
            if not is_same_engine or self.model is None:
                self.progress.reset()
            self._discovered_model = await self._discover_model()
            self._discovered_identity = identity
            self._discovered_connection_id = connection_id
            self._set_state(self._discovered_model)
        self.verification_time = start_time

    async def _discover_model(self) -> ModelInfo:
        """Query the engine's model, and upload its tokenizer files to the object store."""
        epoch = self._connection.epoch
        info = await self.client.fetch_info()
        files = await self._tokenizer_source.load_files(self.client, info)
        stored_digest = self.model.tokenizer_digest if self.model and self._tokenizer_upload_epoch == epoch else None
        tokenizer_digest = await tokenizer_store.upload_tokenizer(self._connection, files, stored_digest)
        self.capacity = info.capacity
        self._tokenizer_upload_epoch = epoch
        eos_ids = info.eos_ids or parse_eos_ids(files)
        # Engines that agree on these fields are interchangeable, and get the same model id.
        fields = (
            info.name,
            info.context_length,
            eos_ids,
            get_default_sampling(info, files),
            tokenizer_digest,
            info.supports_vision,
        )
        model_id = sha256(msgspec.msgpack.encode(fields)).hexdigest()[:_MODEL_ID_LENGTH]
        return ModelInfo(model_id, *fields, is_embedding=info.is_embedding)

    def _set_state(self, model: ModelInfo | None, error_phrase: str = "", is_unresponsive: bool = False) -> None:
        """Log and report the state if it changed. `error_phrase` completes the sentence "The engine at URL ..."."""
        unavailable_reason = f"The engine at {self.url} {error_phrase}." if error_phrase else ""
        if model == self.model and unavailable_reason == self.unavailable_reason:
            return
        self.model = model
        self.unavailable_reason = unavailable_reason
        self.is_unresponsive = is_unresponsive
        model_name = model.name if model else None
        level = logging.WARNING if error_phrase == _STALLED_PHRASE else logging.INFO
        log.log(level, "%s", unavailable_reason or f"The engine at {self.url} serves {model_name!r}.")
        self._on_change(self)
