"""Limits the work that one request's schemas may cause."""

import time

import msgspec

from tokenbus.formats.json_schema import Schema

MAX_SCHEMA_ELEMENTS = 50_000
MAX_COMPILE_SECONDS = 0.25
_BYTES_PER_ELEMENT = 64
_KEYWORDS_PER_ELEMENT = 16
_LITERAL_KEYWORDS = frozenset(("enum", "const", "required", "dependentRequired", "type", "pattern", "$ref"))
_COLLECTION_KEYWORDS = frozenset(
    ("properties", "patternProperties", "dependentSchemas", "prefixItems", "anyOf", "oneOf", "allOf")
)


class SchemaError(Exception):
    """A client's schema is invalid, unsupported or too large."""


class SchemaBudget:
    """Raises SchemaError when the charged work exceeds a limit."""

    def __init__(self) -> None:
        self._element_count = 0
        self._compile_seconds = 0.0

    def charge_elements(self, count: int) -> None:
        self._element_count += count
        if self._element_count > MAX_SCHEMA_ELEMENTS:
            raise SchemaError(
                f"it is too large: the request's schemas expand to more than {MAX_SCHEMA_ELEMENTS} elements"
            )

    def charge_schema(self, schema: Schema) -> None:
        """Charge for one visit of `schema`, without the contents of its subschemas."""
        count = 1 + len(schema) // _KEYWORDS_PER_ELEMENT
        for keyword, value in schema.items():
            if keyword in _LITERAL_KEYWORDS:
                count += len(msgspec.json.encode(value)) // _BYTES_PER_ELEMENT
            elif keyword not in _COLLECTION_KEYWORDS:
                continue
            if isinstance(value, dict | list):
                count += len(value)
            if isinstance(value, dict):
                count += sum(map(len, value)) // _BYTES_PER_ELEMENT
        self.charge_elements(count)

    def charge_compile_time(self, start_time: float) -> None:
        """Charge the `time.thread_time()` since `start_time`. A pattern's size does not predict its compile time."""
        self._compile_seconds += time.thread_time() - start_time
        if self._compile_seconds > MAX_COMPILE_SECONDS:
            raise SchemaError(
                f"the request's `pattern` keywords and grammars take more than {MAX_COMPILE_SECONDS} s to compile"
            )
