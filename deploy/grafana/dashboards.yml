apiVersion: 1
providers:
  - name: Stayline
    type: file
    options:
      path: /etc/grafana/dashboards
