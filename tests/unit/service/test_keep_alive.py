"""Keep-alive events of an idle Responses stream. The source is a stub, since a real one would take minutes."""

import asyncio
from types import SimpleNamespace

import httpx2

from tests.support.response_parsing import parse_response_events
from tokenbus.apis.registry import create_encoder
from tokenbus.apis.responses.decoder import decode_request
from tokenbus.schemas.bus_messages import ResumeState
from tokenbus.schemas.events import GenerationResult
from tokenbus.schemas.stored.tokens import Usage
from tokenbus.service.response_stream import ResponseStream


def test_response_stream_repeats_in_progress_event_in_sequence_when_source_is_idle():
    call = decode_request(b'{"model": "m", "input": "Hi", "stream": true}', "tenant")
    encoder = create_encoder(call.params)
    result = GenerationResult([], "stop", Usage())
    encoder.start_stream(result.usage)
    encoder.end_stream(result, encoder.encode_body(result))
    # Every fourth keep-alive adds a `response.in_progress` event, so these add two.
    pending_chunks = [encoder.keep_alive_event] * 8 + [encoder.drain_buffer()]

    async def read_chunk():
        return pending_chunks.pop(0)

    async def read_stream():
        source = SimpleNamespace(
            params=call.params, resume_state=ResumeState(), read=read_chunk, final_response=None, is_done=False
        )
        stream = ResponseStream(source, call, on_finish=None)
        return b"".join([await stream.read() for _ in range(len(pending_chunks))])

    response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=asyncio.run(read_stream()))
    event_types = [event.type.removeprefix("response.") for event in parse_response_events(response)]
    assert event_types == ["created", "in_progress", "in_progress", "in_progress", "completed"]
