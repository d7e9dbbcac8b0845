apiVersion: 1
providers:
  - name: tokenbus
    type: file
    options:
      path: /etc/grafana/dashboards
