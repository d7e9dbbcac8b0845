"""Storage format version 1. The files in `fixtures_v1/` were encoded by commit 6e90d75 and must never change."""

from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from tests.support.expected_records import EXPECTED_RECORDS, NEWER_RECORDS

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures_v1")


def read_fixture(name):
    return (FIXTURE_DIRECTORY / f"{name}.msgpack").read_bytes()


def drop_newer_fields(value, fixture_value):
    """Return the untyped `value` without the map keys that `fixture_value` lacks, at any depth."""
    if isinstance(value, dict):
        return {key: drop_newer_fields(value[key], fixture_value[key]) for key in value if key in fixture_value}
    if isinstance(value, list):
        return list(map(drop_newer_fields, value, fixture_value, strict=True))
    return value


def collect_field_defaults(type_info, defaults):
    """Add the default of each field reachable from `type_info` to `defaults`, by (class, field name)."""
    if isinstance(type_info, inspect.StructType | inspect.DataclassType):
        for field in type_info.fields:
            if (type_info.cls, field.name) not in defaults:
                has_factory = field.default_factory is not msgspec.NODEFAULT
                defaults[type_info.cls, field.name] = field.default_factory() if has_factory else field.default
                collect_field_defaults(field.type, defaults)
    for attribute in ("item_type", "value_type", "type"):
        if hasattr(type_info, attribute):
            collect_field_defaults(getattr(type_info, attribute), defaults)
    for member_type in (*getattr(type_info, "types", ()), *getattr(type_info, "item_types", ())):
        collect_field_defaults(member_type, defaults)


def iterate_field_values(value):
    """Yield ((class, field name), value) for each field of each record nested in `value`."""
    if isinstance(value, list | tuple):
        for element in value:
            yield from iterate_field_values(element)
    for name in getattr(value, "__struct_fields__", None) or getattr(value, "__dataclass_fields__", ()):
        yield (type(value), name), getattr(value, name)
        yield from iterate_field_values(getattr(value, name))


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURE_DIRECTORY.iterdir()))
def test_fixture_decodes_with_all_fields(name):
    expected = EXPECTED_RECORDS[name]
    assert msgspec.msgpack.decode(read_fixture(name), type=type(expected)) == expected


@pytest.mark.parametrize("name", EXPECTED_RECORDS)
def test_record_encodes_with_the_wire_names_of_its_fixture(name):
    encoded = msgspec.msgpack.encode(EXPECTED_RECORDS[name])
    expected = msgspec.msgpack.decode(read_fixture(name))
    assert drop_newer_fields(msgspec.msgpack.decode(encoded), expected) == expected


@pytest.mark.parametrize(("record", "wire_value"), NEWER_RECORDS)
def test_newer_record_decodes_with_all_fields(record, wire_value):
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(wire_value), type=type(record)) == record


def test_every_stored_field_has_a_non_default_value_in_some_fixture():
    defaults = {}
    records = [*EXPECTED_RECORDS.values(), *(record for record, _ in NEWER_RECORDS)]
    for record in records:
        collect_field_defaults(inspect.type_info(type(record)), defaults)
    covered = {key for key, value in iterate_field_values(records) if value != defaults[key]}
    assert {field_name for _, field_name in defaults.keys() - covered} == {"version"}  # Its only value is 1.
