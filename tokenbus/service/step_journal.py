"""Records the results of an agent loop's steps, so that a rerun replays them: same events, and no tool called twice."""

import msgspec

from tokenbus.coordinator.mcp_client import INTERRUPTED_CALL_MESSAGE
from tokenbus.schemas.bus_messages import McpResult
from tokenbus.schemas.errors import make_unavailable_error
from tokenbus.schemas.events import GenerationResult
from tokenbus.schemas.stored.journals import StepEntry, StoredGeneration, StoredMcpResult
from tokenbus.storage.journal import Journal
from tokenbus.storage.kv_store import RevisionConflictError


class StepJournal:
    def __init__(self, journal: Journal[StepEntry]) -> None:
        self._journal = journal

    async def replay_model_call(self) -> GenerationResult | None:
        """Return the next step's recorded result, or None if the step has not run."""
        entry = await self._read_entry()
        if entry is None or entry.model_call is None:
            return None
        return msgspec.convert(entry.model_call, GenerationResult, from_attributes=True)

    async def record_model_call(self, result: GenerationResult) -> None:
        await self._append_entry(StepEntry(model_call=msgspec.convert(result, StoredGeneration, from_attributes=True)))

    async def replay_mcp_request(self) -> McpResult | None:
        """Return the next step's recorded result, an error if it started and has no result, or else None."""
        entry = await self._read_entry()
        if entry is None:
            return None
        if entry.is_mcp_call_start:
            entry = await self._read_entry()
        if entry and entry.mcp_result:
            return McpResult("", output=entry.mcp_result.output, error=entry.mcp_result.error)
        result = McpResult("", error=INTERRUPTED_CALL_MESSAGE)
        if entry is None:
            await self.record_mcp_result(result)
        return result

    async def record_mcp_call_start(self) -> None:
        await self._append_entry(StepEntry())

    async def record_mcp_result(self, result: McpResult) -> None:
        await self._append_entry(StepEntry(mcp_result=StoredMcpResult(output=result.output, error=result.error)))

    async def _read_entry(self) -> StepEntry | None:
        return await anext(self._journal.read_new_entries(), None)

    async def _append_entry(self, entry: StepEntry) -> None:
        try:
            await self._journal.append(entry)
        except RevisionConflictError:
            raise make_unavailable_error("Another worker runs this response.") from None
