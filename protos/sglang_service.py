"""The methods of SGLang's gRPC service that tokenbus calls."""

from tokenbus.protos import sglang_pb2 as pb
from tokenbus.protos.vllm_service import Method

SERVICE = "sglang.api.v1.SglangService"

METHODS = {
    "Generate": Method(pb.GenerateRequest, pb.GenerateStreamItem, is_streaming=True),
    "HealthCheck": Method(pb.Empty, pb.HealthCheckResponse),
    "GetModelInfo": Method(pb.Empty, pb.GetModelInfoResponse),
    "GetServerInfo": Method(pb.Empty, pb.GetServerInfoResponse),
}
