"""Our protobuf definitions are wire-compatible with vLLM's, as published in smg-grpc-proto."""

import pytest
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from smg_grpc_proto import vllm_engine_pb2 as upstream

from tokenbus.protos import vllm_pb2 as pb
from tokenbus.protos.vllm_service import METHODS, SERVICE

UPSTREAM_SERVICE = upstream.DESCRIPTOR.services_by_name["VllmEngine"]
UPSTREAM_MESSAGES = {
    name: message
    for file in (*upstream.DESCRIPTOR.dependencies, upstream.DESCRIPTOR)
    for name, message in file.message_types_by_name.items()
}
# Declared as bytes, which is the wire encoding of vLLM's packed `repeated uint32`.
PACKED_IDS_FIELD = pb.TokenizedInput.DESCRIPTOR.fields_by_name["input_ids"]


def get_upstream_name(message: Descriptor) -> str:
    return {"UnpackedInput": "TokenizedInput"}.get(message.name, message.name)


def get_wire_format(field: FieldDescriptor) -> tuple:
    message_type = field.message_type
    if message_type and message_type.GetOptions().map_entry:
        content = [get_wire_format(entry_field) for entry_field in message_type.fields]
    else:
        content = get_upstream_name(message_type) if message_type else None
    return field.number, field.type, field.is_repeated, field.is_packed, field.has_presence, content


@pytest.mark.parametrize(
    "field",
    [field for message in pb.DESCRIPTOR.message_types_by_name.values() for field in message.fields],
    ids=lambda field: f"{field.containing_type.name}.{field.name}",
)
def test_field_has_same_wire_format_as_in_vllm(field):
    upstream_field = UPSTREAM_MESSAGES[get_upstream_name(field.containing_type)].fields_by_name[field.name]
    if field is PACKED_IDS_FIELD:
        assert (field.number, field.type, field.is_repeated) == (upstream_field.number, field.TYPE_BYTES, False)
        assert (upstream_field.type, upstream_field.is_packed) == (field.TYPE_UINT32, True)
    else:
        assert get_wire_format(field) == get_wire_format(upstream_field)


@pytest.mark.parametrize("name", METHODS)
def test_method_has_same_signature_as_in_vllm(name):
    method = METHODS[name]
    upstream_method = UPSTREAM_SERVICE.methods_by_name[name]
    assert UPSTREAM_SERVICE.full_name == SERVICE
    assert (upstream_method.client_streaming, upstream_method.server_streaming) == (False, method.is_streaming)
    for message, expected in (
        (method.request_type, upstream_method.input_type),
        (method.response_type, upstream_method.output_type),
    ):
        if message is pb.Empty:
            assert not expected.fields
        else:
            assert message.DESCRIPTOR.name == expected.name
