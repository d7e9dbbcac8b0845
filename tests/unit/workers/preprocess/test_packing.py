"""Token ids packed as protobuf varints."""

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.model import BASE_MODEL
from tokenbus.protos import vllm_pb2 as pb
from tokenbus.workers.preprocess.packing import TokenIdPacker, pack_ids


def test_packed_ids_decode_as_protobuf_repeated_field():
    tokenizer = Tokenizer.from_file(hf_hub_download(BASE_MODEL, "tokenizer.json")).compile()
    encoding = tokenizer.encode("Packed ids 🦉")
    varint_boundary_ids = [0, 127, 128, 16383, 16384, 2**21 - 1]
    serialized = pb.TokenizedInput(
        input_ids=TokenIdPacker(50_000).pack_encoding(encoding) + pack_ids(varint_boundary_ids)
    ).SerializeToString()
    assert list(pb.UnpackedInput.FromString(serialized).input_ids) == encoding.ids + varint_boundary_ids
