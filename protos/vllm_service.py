"""The methods of vLLM's gRPC service that tokenbus calls, and that the embedded engine serves."""

from typing import NamedTuple

from google.protobuf.message import Message

from tokenbus.protos import vllm_pb2 as pb

SERVICE = "vllm.grpc.engine.VllmEngine"


class Method(NamedTuple):
    """A gRPC method with a unary request. `is_streaming` means that the response is a stream."""

    request_type: type[Message]
    response_type: type[Message]
    is_streaming: bool = False


METHODS = {
    "Generate": Method(pb.GenerateRequest, pb.GenerateResponse, is_streaming=True),
    "Embed": Method(pb.EmbedRequest, pb.EmbedResponse),
    "Abort": Method(pb.AbortRequest, pb.Empty),
    "HealthCheck": Method(pb.Empty, pb.HealthCheckResponse),
    "GetModelInfo": Method(pb.Empty, pb.GetModelInfoResponse),
    "GetServerInfo": Method(pb.Empty, pb.GetServerInfoResponse),
    "GetTokenizer": Method(pb.Empty, pb.GetTokenizerChunk, is_streaming=True),
}
