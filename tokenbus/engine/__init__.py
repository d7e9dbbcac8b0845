"""The embedded engine: runs a small model on the CPU and serves it over vLLM's gRPC protocol."""

import os

# onnxruntime reads this variable once, at import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
