"""Creates the stores that ingress and jobs processes use."""

from tokenbus.bus.connection import Connection
from tokenbus.storage.batches import BatchStore
from tokenbus.storage.conversations import ConversationStore
from tokenbus.storage.files import FileStore
from tokenbus.storage.history import HistoryLoader
from tokenbus.storage.job_queue import JobQueue
from tokenbus.storage.responses import ResponseStore


class Stores:
    def __init__(self, connection: Connection, retention_s: float | None) -> None:
        """`retention_s` is the value of --retention, if it was given."""
        self.responses = ResponseStore(connection, retention_s)
        self.conversations = ConversationStore(self.responses.bucket, connection.start_task)
        self.history = HistoryLoader(connection)
        self.job_queue = JobQueue(connection)
        self.files = FileStore(connection)
        self.batches = BatchStore(self.files, self.job_queue)
