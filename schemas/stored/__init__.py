"""Every type that is written to JetStream.

What a release stored must decode in every later release. Keep each tag, literal value and wire name
(`msgspec.field(name=...)`), and the field order of `array_like` structs. Add fields only with defaults, and cover them
in `tests/unit/storage/`.
"""
