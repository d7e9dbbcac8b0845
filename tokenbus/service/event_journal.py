"""The journal of a background response. Its final entry decides the outcome, and only one writer can append it."""

from collections.abc import AsyncIterator
from compression import zstd

from msgspec.structs import replace

from tokenbus.apis.responses.encoder import QUEUED_EVENT_COUNT
from tokenbus.apis.responses.interruption import InterruptionEncoder, PartialOutput
from tokenbus.schemas.bus_messages import ResumeState
from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.stored.journals import EventsEntry, SettledRequest
from tokenbus.schemas.stored.responses import StoredResponse
from tokenbus.schemas.stored.tokens import Usage
from tokenbus.storage.journal import Journal

_FRAME_BYTES = 2**18  # The uncompressed size at which events are compressed into one zstd frame.


class EventJournal:
    """Summarizes the entries that it has read or appended."""

    def __init__(self, journal: Journal[EventsEntry]) -> None:
        self.resume_state = ResumeState()
        self.settled_request: SettledRequest | None = None
        self.starts_without_progress = 0
        self.final_entry: EventsEntry | None = None
        self.has_draft = False
        self._journal = journal
        self._queued_events = b""  # Those of the first entry, which are all that precede a draft.
        # The events before `final_entry`.
        self._frames: list[bytes] = []
        self._uncompressed_events = bytearray()

    @property
    def length(self) -> int:
        return self._journal.length

    async def read_new_entries(self) -> AsyncIterator[EventsEntry]:
        if self.final_entry:
            return
        async for entry in self._journal.read_new_entries():
            self._apply_entry(entry)
            yield entry
            if self.final_entry:
                return

    async def read_to_end(self) -> None:
        async for _ in self.read_new_entries():
            pass

    async def append_entry(self, entry: EventsEntry) -> None:
        """Raise RevisionConflictError if another writer has appended since the last read."""
        await self._journal.append(entry)
        self._apply_entry(entry)

    async def append_start_marker(self) -> None:
        sequence_number = QUEUED_EVENT_COUNT if self.has_draft else self.resume_state.sequence_number
        await self.append_entry(EventsEntry.make_start_marker(sequence_number))

    def make_failure_entry(self, pending_response: StoredResponse, error_info: ErrorInfo) -> EventsEntry:
        """Return a final entry that follows the non-final entries."""
        encoder = InterruptionEncoder(pending_response.body, self.resume_state.sequence_number)
        response = replace(pending_response, body=encoder.write_error(error_info), has_failed=True)
        return EventsEntry(data=encoder.drain_buffer(), sequence_number=encoder.sequence_number, response=response)

    def make_cancellation_entry(
        self, pending_response: StoredResponse, output: PartialOutput, usage: Usage
    ) -> EventsEntry:
        encoder = InterruptionEncoder(pending_response.body, self.resume_state.sequence_number)
        body = encoder.write_cancellation(output.encode_items(), usage)
        response = replace(pending_response, status="cancelled", body=body, output=output.get_history_items())
        return EventsEntry(data=encoder.drain_buffer(), sequence_number=encoder.sequence_number, response=response)

    def compress_events(self, final_entry: EventsEntry) -> list[bytes]:
        """Return the events of the non-final entries and of `final_entry`, as zstd frames of whole events."""
        return [*self._frames, zstd.compress(self._uncompressed_events + final_entry.data)]

    def _apply_entry(self, entry: EventsEntry) -> None:
        if entry.response:
            self.final_entry = entry
            return
        if self.length == 1:
            self._queued_events = entry.data
        if entry.is_start_marker and self.has_draft:
            self.resume_state = ResumeState()
            self._frames.clear()
            self._uncompressed_events = bytearray(self._queued_events)
        self.has_draft = entry.is_draft
        resume_state = self.resume_state
        resume_state.token_ids += entry.token_ids
        resume_state.logprobs += entry.logprobs
        resume_state.sequence_number = entry.sequence_number
        resume_state.prompt_usage = entry.prompt_usage or resume_state.prompt_usage
        resume_state.tokenizer_digest = entry.tokenizer_digest or resume_state.tokenizer_digest
        self.settled_request = entry.settled_request or self.settled_request
        if not entry.is_draft:
            self.starts_without_progress = self.starts_without_progress + 1 if entry.is_start_marker else 0
        self._uncompressed_events += entry.data
        if len(self._uncompressed_events) >= _FRAME_BYTES:
            self._frames.append(zstd.compress(self._uncompressed_events))
            self._uncompressed_events.clear()
