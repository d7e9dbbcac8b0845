"""The keys of stored records. Their segments are part of the storage format, and must not change."""

from hashlib import sha256

from tokenbus.schemas.ids import get_chain_id, get_response_id, is_response_id
from tokenbus.storage.kv_store import make_key

# In the responses bucket: TENANT.SEGMENT.ID
RESPONSE_SEGMENT = "response"
ECHOED_FIELDS_SEGMENT = "echo"
_CHAIN_VERSION_SEGMENT = "deletions"
CONVERSATION_SEGMENT = "thread"

# In the batches bucket: TENANT.SEGMENT.ID
_FILE_SEGMENT = "file"
_BATCH_SEGMENT = "batch"
_WORK_STATE_SEGMENT = "work"

# Below a batch's work state: TENANT.work.BATCH_ID.SEGMENT.NUMBER
_PARTITION_STATE_SEGMENT = "lane"
_SHARD_LINES_SEGMENT = "slice"
_SHARD_LINE_IDS_SEGMENT = "labels"
_SHARD_JOURNAL_SEGMENT = "results"
_STEP_JOURNAL_SEGMENT = "steps"

ALL_TENANTS_FILE_PREFIX = f"*.{_FILE_SEGMENT}"
ALL_TENANTS_BATCH_PREFIX = f"*.{_BATCH_SEGMENT}"
ALL_TENANTS_WORK_STATE_PREFIX = f"*.{_WORK_STATE_SEGMENT}"


def parse_tenant(key: str) -> str:
    return bytes.fromhex(key.partition(".")[0]).decode()


def parse_record_id(key: str) -> str:
    return key.rpartition(".")[2]


def parse_work_state_batch_id(key: str) -> str:
    return key.split(".")[2]


def parse_record_key(key: str) -> tuple[str, str, str]:
    """Return the tenant, segment and id of TENANT.SEGMENT.ID or of a key below it."""
    _, segment, record_id, *_ = key.split(".")
    return parse_tenant(key), segment, record_id


def make_response_key(tenant: str, response_id: str) -> str:
    return make_key(tenant, RESPONSE_SEGMENT, response_id)


def make_echoed_fields_key(tenant: str, digest: str) -> str:
    """Return the key of the `instructions`, `tools` and `text` that responses repeat. `digest` is their SHA-256."""
    return make_key(tenant, ECHOED_FIELDS_SEGMENT, digest)


def make_chain_version_key(tenant: str, response_id: str) -> str:
    """Return the key whose revision tags the cached turns of the chain of `response_id`."""
    return make_key(tenant, _CHAIN_VERSION_SEGMENT, get_chain_id(response_id))


class ConversationKeys:
    def __init__(self, tenant: str, conversation_id: str) -> None:
        self.record_key = make_key(tenant, CONVERSATION_SEGMENT, conversation_id)
        self.tail_key = f"{self.record_key}.tail"
        self.version_key = f"{self.record_key}.version"

    def make_turn_key(self, index: int) -> str:
        return f"{self.record_key}.turn.{index}"

    def make_listed_turn_key(self, turn_key: str) -> str:
        """Return the full key for `turn_key`, an element of `Conversation.turn_keys`."""
        return f"{self.record_key}.{turn_key}"

    def make_locator_key(self, item_or_turn_id: str) -> str:
        """A turn and the items whose ids derive from its id share one locator."""
        turn_id = get_response_id(item_or_turn_id)
        name = turn_id if is_response_id(turn_id) else item_or_turn_id
        return f"{self.record_key}.item.{sha256(name.encode()).hexdigest()[:32]}"


def make_file_prefix(tenant: str) -> str:
    return make_key(tenant, _FILE_SEGMENT)


def make_file_key(tenant: str, file_id: str) -> str:
    return make_key(tenant, _FILE_SEGMENT, file_id)


def make_batch_prefix(tenant: str) -> str:
    return make_key(tenant, _BATCH_SEGMENT)


def make_batch_key(tenant: str, batch_id: str) -> str:
    return make_key(tenant, _BATCH_SEGMENT, batch_id)


# In the events bucket, for a background response: TENANT.RESPONSE_ID.SEGMENT
def make_request_body_key(tenant: str, response_id: str) -> str:
    return make_key(tenant, response_id, "request")


def make_event_journal_prefix(tenant: str, response_id: str) -> str:
    return make_key(tenant, response_id, "events")


def make_background_step_journal_prefix(tenant: str, response_id: str) -> str:
    """Return the prefix of the results of the response's agent loop steps: its model calls and MCP calls."""
    return make_key(tenant, response_id, _STEP_JOURNAL_SEGMENT)


class BatchWorkKeys:
    """The keys of one batch's work state, which is deleted when the batch ends.

    A shard is a group of lines that runs as one job. A partition is every Nth shard, of which one is queued at a time.
    """

    def __init__(self, tenant: str, batch_id: str) -> None:
        self.prefix = make_key(tenant, _WORK_STATE_SEGMENT, batch_id)

    def make_partition_key(self, partition_index: int) -> str:
        return f"{self.prefix}.{_PARTITION_STATE_SEGMENT}.{partition_index}"

    def make_shard_key(self, shard_index: int) -> str:
        return f"{self.prefix}.{_SHARD_LINES_SEGMENT}.{shard_index}"

    def make_line_ids_key(self, shard_index: int) -> str:
        return f"{self.prefix}.{_SHARD_LINE_IDS_SEGMENT}.{shard_index}"

    def make_shard_journal_prefix(self, shard_index: int) -> str:
        return f"{self.prefix}.{_SHARD_JOURNAL_SEGMENT}.{shard_index}"

    def make_step_journal_prefix(self, line_number: int) -> str:
        return f"{self.prefix}.{_STEP_JOURNAL_SEGMENT}.{line_number}"
