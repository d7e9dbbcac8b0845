"""Starts decoded API calls, and stores the responses that they produce."""

from functools import partial

from msgspec.structs import replace

from tokenbus.apis.registry import create_encoder
from tokenbus.coordinator.coordinator import Coordinator, apply_model_defaults
from tokenbus.coordinator.output_stream import OutputStream, read_body
from tokenbus.coordinator.request_state import RunOptions
from tokenbus.schemas.agent import AgentOptions
from tokenbus.schemas.encoder_options import ValidationOptions
from tokenbus.schemas.events import GenerationResult
from tokenbus.schemas.request import ChatInput, DecodedCall, InferenceRequest, RequestParams, ResponsesCall, ToolChoice
from tokenbus.schemas.stored.items import Item
from tokenbus.schemas.stored.journals import StepEntry
from tokenbus.schemas.stored.responses import ECHO_PLACEHOLDER, StoredResponse
from tokenbus.schemas.stored.tokens import Usage
from tokenbus.service.agent_loop import AgentLoop
from tokenbus.service.agent_output import AgentOutput
from tokenbus.service.agent_stream import AgentStream
from tokenbus.service.background import BackgroundService
from tokenbus.service.conversation_turns import append_to_conversation
from tokenbus.service.mcp_call_guard import McpCallGuard
from tokenbus.service.mcp_caller import McpCaller
from tokenbus.service.response_stream import ResponseHandler, ResponseSource, ResponseStream, make_stored_response
from tokenbus.service.settled_request import make_settled_request
from tokenbus.service.step_journal import StepJournal
from tokenbus.service.step_runner import StepRunner
from tokenbus.storage.journal import Journal
from tokenbus.storage.stores import Stores


class RequestService:
    def __init__(
        self, coordinator: Coordinator, stores: Stores, *, background: BackgroundService, mcp_guard: McpCallGuard
    ) -> None:
        self._coordinator = coordinator
        self._stores = stores
        self._background = background
        self._mcp_guard = mcp_guard

    async def pin_history(self, call: ResponsesCall) -> ResponsesCall:
        """Must precede the start of `call`, so that its stored response records which conversation turns it saw."""
        return await self._stores.conversations.pin_turns(call)

    def start_api_call(
        self, call: DecodedCall, options: RunOptions, journal: Journal[StepEntry] | None = None
    ) -> OutputStream:
        """`journal` makes the steps of an agent loop durable."""
        if isinstance(call, ResponsesCall):
            return self.start_response(call, options, on_finish=partial(self.store_response, call), journal=journal)
        return self._coordinator.start_call(call, options)

    def start_response(
        self,
        call: ResponsesCall,
        options: RunOptions,
        *,
        on_finish: ResponseHandler,
        journal: Journal[StepEntry] | None = None,
    ) -> ResponseStream:
        """`on_finish` receives the finished or failed response before the client does."""
        self._coordinator.check_capacity(1)
        source: ResponseSource
        if call.agent_options:
            source = self._start_agent_loop(call, call.agent_options, options=options, journal=journal)
        else:
            source = self._coordinator.start_request(call.request, options)
        return ResponseStream(source, call, on_finish)

    async def submit_background_response(
        self, call: ResponsesCall, request_body: bytes, options: RunOptions
    ) -> StoredResponse:
        """Validate `call` and queue it. A jobs worker decodes `request_body`, and applies what is settled here."""
        identity = call.agent_options.identity if call.agent_options else None
        if identity and (response := await self._mcp_guard.find_queued_response(call.params, identity)):
            return response
        settled_call = await self._settle_call(call, options)
        response = await self._background.submit(settled_call, request_body, make_settled_request(call, settled_call))
        if identity:
            await self._mcp_guard.mark_answered(call.params, identity)
        return response

    async def create_empty_response(self, call: ResponsesCall, on_finish: ResponseHandler) -> bytes:
        """Finish `call` without generating, and return its events. A later call can continue from its input."""
        params = replace(call.params, model=self._coordinator.router.resolve_model_name(call.params.model))
        await self._load_history(params, call.chat_input)  # Rejects an unknown history, and renews a known one.
        encoder = create_encoder(params)
        result = GenerationResult(parts=[], finish_reason="stop", usage=Usage())
        body = encoder.encode_body(result)
        await on_finish(make_stored_response(call, body))
        encoder.start_stream(result.usage)
        encoder.end_stream(result, body)
        return encoder.drain_buffer().replace(ECHO_PLACEHOLDER, call.echo)

    async def store_response(self, call: ResponsesCall, response: StoredResponse) -> None:
        await append_to_conversation(self._stores, call.params.tenant, response)
        if call.params.store:
            await self._stores.responses.put(call.params.tenant, response, call.echo)

    def _start_agent_loop(
        self,
        call: ResponsesCall,
        agent_options: AgentOptions,
        *,
        options: RunOptions,
        journal: Journal[StepEntry] | None,
    ) -> AgentStream:
        agent_options = self._resolve_mcp_servers(agent_options, call.params.tenant)
        router = self._coordinator.router
        model = router.get_model(router.resolve_model_name(call.params.model))
        params = apply_model_defaults(call.params, model)
        step_journal = StepJournal(journal) if journal else None
        steps = StepRunner(self._coordinator, params, options=options, journal=step_journal)
        mcp_caller = McpCaller(
            self._coordinator.mcp_client,
            self._mcp_guard,
            params=params,
            identity=agent_options.identity,
            journal=step_journal,
            traceparent=options.traceparent,
        )
        output = AgentOutput(params, is_background=call.is_background, resume_state=options.resume_state)
        loop = AgentLoop(
            call.chat_input,
            agent_options,
            steps=steps,
            mcp_caller=mcp_caller,
            output=output,
            context_length=model.context_length,
            load_history=partial(self._load_history, params),
        )
        return AgentStream(loop.run(), steps=steps, mcp_caller=mcp_caller, output=output)

    async def _settle_call(self, call: ResponsesCall, options: RunOptions) -> ResponsesCall:
        """Raise any error that preprocess would. Return `call` with its served model, defaults and MCP servers."""
        chat_input = call.chat_input
        agent_options = call.agent_options
        if agent_options:
            agent_options = self._resolve_mcp_servers(agent_options, call.params.tenant)
            # The MCP servers' tools are not known yet, and compaction may shorten the prompt.
            truncation = chat_input.truncation if agent_options.compaction_mode == "never" else "on_overflow"
            chat_input = replace(chat_input, tool_choice=ToolChoice(), truncation=truncation)
        params = replace(call.params, encoder_options=ValidationOptions(), stream=False)
        state = self._coordinator.start_request(InferenceRequest(params, chat_input), options)
        await read_body(state)
        params = replace(call.params, model=state.params.model, sampling=state.params.sampling)
        return replace(call, params=params, agent_options=agent_options)

    def _resolve_mcp_servers(self, agent_options: AgentOptions, tenant: str) -> AgentOptions:
        servers = [self._coordinator.mcp_client.resolve_server(server, tenant) for server in agent_options.servers]
        return replace(agent_options, servers=servers)

    async def _load_history(self, params: RequestParams, chat_input: ChatInput) -> list[Item]:
        items, _ = await self._stores.history.load_history(params, chat_input, self._stores.responses.retention_s)
        return items
