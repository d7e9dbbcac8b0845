"""Type aliases for JSON values."""

type JsonObject = dict[str, object]
