# Prometheus, and Grafana with a dashboard.
services:
  ingress:
    environment:
      TOKENBUS_METRICS_KEY: ${METRICS_KEY:?set it in compose/.env}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    logging: { driver: local }
    secrets: [metrics_key]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      start_period: 1m

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    logging: { driver: local }
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in compose/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tokenbus.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["${PUBLISH_GRAFANA:-127.0.0.1:3000}:3000"]
    depends_on: [prometheus]
    volumes:
      - ./monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/tokenbus.yaml:ro
      - ./monitoring/dashboards.yaml:/etc/grafana/provisioning/dashboards/tokenbus.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/tokenbus.json:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      start_period: 1m

secrets:
  metrics_key: { environment: METRICS_KEY }

volumes:
  prometheus:
  grafana:
