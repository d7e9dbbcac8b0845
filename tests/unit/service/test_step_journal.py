import asyncio

import msgspec

from tests.support.expected_records import GENERATION_RESULT
from tokenbus.coordinator.mcp_client import INTERRUPTED_CALL_MESSAGE
from tokenbus.schemas.bus_messages import McpResult
from tokenbus.schemas.events import OutputPart
from tokenbus.schemas.stored.journals import StepEntry
from tokenbus.service.step_journal import StepJournal


class InMemoryJournal:
    def __init__(self, entries):
        self.entries = entries
        self._read_count = 0

    async def read_new_entries(self):
        while self._read_count < len(self.entries):
            self._read_count += 1
            yield self.entries[self._read_count - 1]

    async def append(self, entry):
        self.entries.append(msgspec.msgpack.decode(msgspec.msgpack.encode(entry), type=StepEntry))
        self._read_count += 1


def test_model_call_keeps_every_field_between_stored_and_runtime_types():
    stored_entries = [StepEntry(model_call=GENERATION_RESULT)]
    result = asyncio.run(StepJournal(InMemoryJournal(stored_entries)).replay_model_call())
    assert isinstance(result.parts[0], OutputPart)
    recorded_entries = []
    asyncio.run(StepJournal(InMemoryJournal(recorded_entries)).record_model_call(result))
    assert recorded_entries == stored_entries


def test_finished_mcp_call_is_replayed():
    entries = []
    first_run = StepJournal(InMemoryJournal(entries))
    assert asyncio.run(first_run.replay_mcp_request()) is None
    asyncio.run(first_run.record_mcp_call_start())
    asyncio.run(first_run.record_mcp_result(McpResult("key", output="42")))
    assert asyncio.run(StepJournal(InMemoryJournal(entries)).replay_mcp_request()).output == "42"


def test_interrupted_mcp_call_replays_as_an_error_that_is_recorded_once():
    entries = [StepEntry()]  # An empty entry records the start of an MCP call.
    for _ in range(2):
        assert asyncio.run(StepJournal(InMemoryJournal(entries)).replay_mcp_request()).error == INTERRUPTED_CALL_MESSAGE
        assert len(entries) == 2
