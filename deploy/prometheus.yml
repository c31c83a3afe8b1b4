global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: stayline-gateway
    static_configs:
      - targets: ["gateway-1:9080", "gateway-2:9080"]
  - job_name: stayline-worker
    dns_sd_configs:
      - names: [worker, gpu-worker, vllm-worker]
        type: A
        port: 9081
        refresh_interval: 5s
