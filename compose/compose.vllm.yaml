# Replaces the embedded engine with vLLM on an NVIDIA GPU.
services:
  engine:
    build: !override
      context: .
      dockerfile: vllm.Dockerfile
    command: ["${MODEL:?name the model for vLLM in compose/.env}", --grpc, --host, 0.0.0.0, --port, "50051"]
    environment: !override
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: !override ["vllm:/root/.cache"]
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  vllm:
