"""Finds and reads the uploaded files that attachments refer to by id."""

from tokenbus.schemas.errors import ApiError, make_bad_request_error, quote_text
from tokenbus.schemas.stored.batches import StoredFile
from tokenbus.schemas.stored.items import Attachment
from tokenbus.storage.files import FileStore
from tokenbus.storage.object_store import ObjectMissingError

_MAX_TOTAL_MIB = 64
_MAX_TOTAL_BYTES = _MAX_TOTAL_MIB * 2**20


class StoredFiles:
    """The files of one request of `tenant`."""

    def __init__(self, file_store: FileStore, tenant: str) -> None:
        self.total_bytes = 0  # A file counts once per reference.
        self.files_by_id: dict[str, StoredFile] = {}
        self._file_store = file_store
        self._tenant = tenant

    async def load_metadata(self, attachments: list[Attachment]) -> None:
        """Find the file of each of `attachments` that has only an id. Raise a 400 if it is missing or too large."""
        for attachment in attachments:
            if attachment.data or not (file_id := attachment.file_id):
                continue
            file = self.files_by_id.get(file_id) or await self._file_store.find(self._tenant, file_id)
            if file is None:
                raise _make_missing_file_error(file_id)
            self.files_by_id[file_id] = file
            self.total_bytes += file.size
            if self.total_bytes > _MAX_TOTAL_BYTES:
                message = f"With {quote_text(file_id)}, the conversation's files are larger than {_MAX_TOTAL_MIB} MiB."
                raise make_bad_request_error(message, code="unsupported_content")

    async def read_bytes(self, file_id: str) -> bytes:
        try:
            return b"".join([chunk async for chunk in self._file_store.read_chunks(self._tenant, file_id)])
        except ObjectMissingError:
            raise _make_missing_file_error(file_id) from None


def _make_missing_file_error(file_id: str) -> ApiError:
    return make_bad_request_error(f"No file has the id {quote_text(file_id)}.", code="unsupported_content")
