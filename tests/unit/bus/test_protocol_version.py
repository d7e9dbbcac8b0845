"""The protocol version identifies the wire format of the bus messages."""

import zlib

import msgspec
from msgspec import inspect

from tokenbus.bus.subjects import PROTOCOL_VERSION
from tokenbus.schemas.bus_messages import BusMessage, PostprocessParams
from tokenbus.schemas.events import StepEvent
from tokenbus.schemas.membership import Heartbeat

# A released version's checksum never changes: after a change to a message, add the next version.
# Maps each protocol version to the CRC-32 of its wire format.
SCHEMA_CHECKSUMS = {2: 2844421568}


def describe_wire_format(type_info, ancestors=()):
    """Return the tags, wire names, field order and types of `type_info`, without Python names or docstrings."""
    if isinstance(type_info, tuple):
        return [describe_wire_format(member, ancestors) for member in type_info]
    if isinstance(type_info, inspect.StructType | inspect.DataclassType):
        if type_info.cls in ancestors:
            return "recursive"
        is_array = getattr(type_info, "array_like", False)
        fields = [
            ["" if is_array else field.encode_name, describe_wire_format(field.type, (*ancestors, type_info.cls))]
            for field in type_info.fields
        ]
        return [getattr(type_info, "tag", None), fields]
    if isinstance(type_info, inspect.Type):
        return [type(type_info).__name__, describe_wire_format(msgspec.structs.astuple(type_info), ancestors)]
    return type_info


def test_protocol_version_changes_when_bus_message_schema_changes():
    message_types = inspect.multi_type_info([BusMessage, PostprocessParams, StepEvent, Heartbeat])
    assert zlib.crc32(msgspec.json.encode(describe_wire_format(message_types))) == SCHEMA_CHECKSUMS[PROTOCOL_VERSION]
