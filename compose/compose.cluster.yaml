# A three-node NATS cluster with all stored data replicated. It starts empty and does not use the single broker's volume.
x-node: &node
  command: [nats-server, --config, /etc/nats/cluster.conf]

x-routes: &routes
  NATS_ROUTES: >-
    ["nats://route:${NATS_PASSWORD}@nats:6222",
    "nats://route:${NATS_PASSWORD}@nats-2:6222",
    "nats://route:${NATS_PASSWORD}@nats-3:6222"]

x-role: &role
  environment:
    TOKENBUS_REPLICAS: "3"
    TOKENBUS_NATS: "nats://tokenbus:${NATS_PASSWORD}@nats:4222,\
      nats://tokenbus:${NATS_PASSWORD}@nats-2:4222,\
      nats://tokenbus:${NATS_PASSWORD}@nats-3:4222"
  depends_on:
    nats-2: { condition: service_started }
    nats-3: { condition: service_started }

services:
  nats:
    <<: *node
    environment: { <<: *routes, NATS_NAME: nats-1 }
    volumes: ["broker-1:/data"]
  nats-2:
    <<: *node
    extends: { file: compose.yaml, service: nats }
    environment: { <<: *routes, NATS_NAME: nats-2 }
    volumes: ["broker-2:/data"]
  nats-3:
    <<: *node
    extends: { file: compose.yaml, service: nats }
    environment: { <<: *routes, NATS_NAME: nats-3 }
    volumes: ["broker-3:/data"]
  ingress: *role
  preprocess: *role
  dispatch: *role
  postprocess: *role
  jobs: *role
  tools: *role

volumes:
  broker-1:
  broker-2:
  broker-3:
