FROM vllm/vllm-openai:v0.32.0
# vLLM's gRPC server is a separate package.
RUN python3 -m pip install --no-cache-dir smg-grpc-servicer==0.14.1
ENTRYPOINT ["vllm", "serve"]
