scrape_configs:
  # Each ingress reports the metrics of all processes, so scraping more than one would duplicate them.
  - job_name: tokenbus
    scrape_interval: 15s
    authorization:
      credentials_file: /run/secrets/metrics_key
    static_configs:
      - targets: ["ingress:8000"]
