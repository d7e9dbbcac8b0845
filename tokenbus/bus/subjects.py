"""NATS subjects, buckets and streams. They contain only names that tokenbus generated, never client input."""

RESPONSES_BUCKET = "tokenbus_responses"
TOKENIZERS_BUCKET = "tokenbus_tokenizers"
EVENTS_BUCKET = "tokenbus_events"
BATCHES_BUCKET = "tokenbus_batches"
FILES_BUCKET = "tokenbus_files"
JOBS_STREAM = "tokenbus_jobs"

# Replaces the role in the subject of the first heartbeat of an epoch. Every member responds with a heartbeat.
JOIN_TOKEN = "hello"

# Increment it with any change to a bus message. A process receives only the heartbeats of its own version, and sends
# only to processes whose heartbeats it receives, so fleets of two versions can share a broker during an upgrade.
PROTOCOL_VERSION = 2


def make_heartbeat_subject(role: str) -> str:
    return f"tokenbus.heartbeats.v{PROTOCOL_VERSION}.{role}"


def make_inbox_subject(member_name: str) -> str:
    return f"tokenbus.inbox.{member_name}"


def make_large_message_subject(member_name: str) -> str:
    """Return the subject on which `member_name` serves the chunks of its large messages."""
    return f"tokenbus.parcels.{member_name}"


def make_job_subject(queue_name: str) -> str:
    return f"tokenbus.jobs.{queue_name}"


def make_metrics_subject(member_name: str) -> str:
    return f"tokenbus.metrics.{member_name}"
