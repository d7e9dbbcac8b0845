"""Adds a finished response to its conversation."""

from tokenbus.schemas.stored.items import assign_item_ids
from tokenbus.schemas.stored.responses import StoredResponse, StoredTurn
from tokenbus.storage.stores import Stores


async def append_to_conversation(stores: Stores, tenant: str, response: StoredResponse) -> None:
    """Add the items of `response` to its conversation, unless it has none, has failed or was cancelled.

    It is idempotent. Call it before storing `response`, so that a crash leaves no completed response without its turn.
    """
    if not response.conversation_id or response.has_failed or response.status == "cancelled":
        return
    input_items = await stores.history.resolve_references(
        tenant,
        assign_item_ids(response.input, response.id),
        retention_s=stores.responses.retention_s,
        now=response.created,
    )
    turn = StoredTurn(
        id=response.id,
        created=response.created,
        parent_id=None,
        input=input_items,
        output=response.output,
        sampled_tokens=response.sampled_tokens,
    )
    await stores.conversations.append_turn(tenant, response.conversation_id, turn)
