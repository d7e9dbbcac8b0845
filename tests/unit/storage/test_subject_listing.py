"""A subject listing continues past the broker's page limit."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from tokenbus.storage.subject_listing import count_messages_by_subject

PAGE_SIZE = 100


@pytest.mark.parametrize("deletions_per_page", [0, 3])
def test_listing_has_every_remaining_subject(deletions_per_page):
    subjects = [f"key.{index:03}" for index in range(350)]

    async def request(_, payload, timeout):
        offset = json.loads(payload)["offset"]
        page = {"total": len(subjects), "state": {"subjects": dict.fromkeys(subjects[offset:][:PAGE_SIZE], 1)}}
        del subjects[:deletions_per_page]
        return SimpleNamespace(data=json.dumps(page))

    connection = SimpleNamespace(nats=SimpleNamespace(request=request))
    assert asyncio.run(count_messages_by_subject(connection, "stream", "key.*")).keys() >= set(subjects)
