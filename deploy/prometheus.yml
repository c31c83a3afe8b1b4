global:
  scrape_interval: 5s

scrape_configs:
  - job_name: stayline-gateway
    static_configs:
      - targets: ["gateway-1:9080", "gateway-2:9080"]
  - job_name: stayline-worker
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 9081
        refresh_interval: 5s
