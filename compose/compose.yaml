# tokenbus with its embedded model. docs/compose.md explains the variables and the overlays.
name: tokenbus

x-container: &container
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: &logging
    driver: local # Unlike the default driver, this one rotates log files.

x-environment: &environment
  TOKENBUS_NATS: nats://tokenbus:${NATS_PASSWORD:?set it in compose/.env}@nats:4222

x-role: &role
  <<: *container
  build:
    context: ..
    dockerfile: compose/Dockerfile
    args: { EXTRAS: "[tracing]" }
  environment: *environment
  stop_grace_period: 40s # Longer than the default --drain-seconds of 30.
  depends_on: &broker
    nats: { condition: service_healthy }
  healthcheck:
    test: [CMD, tokenbus, status, --here]
    interval: 30s
    timeout: 10s
    start_period: 30s

# Compose stops services in reverse dependency order, so ingress and jobs drain while the workers still run.
x-after-workers: &after-workers
  <<: *broker
  preprocess: { condition: service_started }
  dispatch: { condition: service_started }
  postprocess: { condition: service_started }

services:
  nats:
    image: nats:2-alpine
    restart: unless-stopped
    logging: *logging
    command: [nats-server, --config, /etc/nats/single.conf]
    environment:
      # NATS parses the value as configuration syntax: without quotes, a leading digit would start a number.
      NATS_PASSWORD: '"${NATS_PASSWORD:?set it in compose/.env}"'
    volumes:
      - ./nats:/etc/nats:ro
      - broker:/data
    stop_grace_period: 40s
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
      timeout: 5s
      start_period: 5m # JetStream recovers its store before it reports healthy.

  ingress:
    <<: *role
    command: [ingress]
    environment:
      <<: *environment
      TOKENBUS_HOST: 0.0.0.0
      TOKENBUS_PORT: "8000"
      TOKENBUS_API_KEY: ${TOKENBUS_API_KEY:?set it in compose/.env}
      TOKENBUS_MCP_SERVER: ${TOKENBUS_MCP_SERVER:-}
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    depends_on: *after-workers
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health/ready')"]
      interval: 10s
      timeout: 5s
      start_period: 30m # The engine may have to download its model.

  preprocess:
    <<: *role
    command: [worker, preprocess]

  dispatch:
    <<: *role
    command: [worker, dispatch]
    environment:
      <<: *environment
      TOKENBUS_BACKEND: grpc://engine:50051 # Each IP address of the host name is one engine.
      HF_TOKEN: ${HF_TOKEN:-} # To download the tokenizer if the engine does not provide it.
    depends_on:
      <<: *broker
      engine: { condition: service_started }

  postprocess:
    <<: *role
    command: [worker, postprocess]

  jobs:
    <<: *role
    command: [worker, jobs]
    environment: &with-mcp
      <<: *environment
      TOKENBUS_MCP_SERVER: ${TOKENBUS_MCP_SERVER:-}
    depends_on: *after-workers

  tools:
    <<: *role
    profiles: [mcp]
    command: [worker, tools]
    environment: *with-mcp

  engine:
    <<: *container
    build:
      context: ..
      dockerfile: compose/Dockerfile
      args: { EXTRAS: "[engine]" }
    command: [engine]
    environment:
      TOKENBUS_HOST: 0.0.0.0
      TOKENBUS_PORT: "50051"
      TOKENBUS_MODEL: ${MODEL:-}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["models:/home/tokenbus/.cache"]
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - |
          import grpc
          from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as rpc
          reply = rpc.HealthStub(grpc.insecure_channel("127.0.0.1:50051")).Check(pb.HealthCheckRequest(), timeout=5)
          raise SystemExit(reply.status != reply.SERVING)
      interval: 30s
      timeout: 10s
      start_period: 30m

volumes:
  broker:
  models:
