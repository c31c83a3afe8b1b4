# On 127.0.0.1: calls at :8080, Grafana at :3000, Prometheus at :9090, and the console at :9080.
# docs/guides/deploying.md explains the variables, and the profiles `gpu`, `vllm` and `sentinel`.
name: stayline

x-stayline: &stayline
  build: .
  environment:
    STAYLINE_REDIS: ${REDIS_URL:-redis://redis:6379}
    STAYLINE_ADMIN_HOST: 0.0.0.0
    # The console's password. If it is empty, the console is off.
    STAYLINE_ADMIN_TOKEN: ${ADMIN_TOKEN:-}
    STAYLINE_LOG_FORMAT: json
  depends_on:
    redis:
      condition: service_healthy
  # Use an init process, because process 1 ignores signals that it has no handler for.
  init: true
  restart: unless-stopped
  # Allow time for a worker's --drain-timeout, and for the exit after it.
  stop_grace_period: 35s

x-redis: &redis
  image: redis:8
  user: redis
  healthcheck:
    test: [CMD, redis-cli, -e, ping]
    interval: 1s
    retries: 30
  restart: unless-stopped

x-sentinel: &sentinel
  image: redis:8
  user: redis
  profiles: [sentinel]
  # A sentinel keeps its state in its configuration file, so each needs a copy.
  command:
    - sh
    - -c
    - test -f sentinel.conf || cat /etc/sentinel.conf > sentinel.conf;
      exec redis-server sentinel.conf --sentinel
  volumes: [./deploy/sentinel.conf:/etc/sentinel.conf:ro]
  depends_on: [redis, redis-replica]
  restart: unless-stopped

services:
  redis:
    <<: *redis
    command: [redis-server, --appendonly, "yes", --maxmemory, 1gb, --maxmemory-policy, noeviction]
    volumes: [redis:/data]
    networks: {default: {ipv4_address: 172.28.90.10}}

  gateway-1: &gateway
    <<: *stayline
    command:
      - gateway
      - --host=0.0.0.0
      - --no-auth
      - --public-url=ws://127.0.0.1:8080
      - --default-model=${DEFAULT_MODEL:-${ADAPTER:-parrot}}
    # A gateway serves callers that cannot resume until they hang up, for up to an hour.
    stop_grace_period: 3610s
  gateway-2: *gateway

  worker:
    <<: *stayline
    build: {context: ., args: {EXTRAS: "${EXTRAS:-}"}}
    command: [worker, "--adapter=${ADAPTER:-parrot}"]
    volumes: [models:/home/stayline/.cache]
    deploy:
      replicas: 2

  proxy:
    image: haproxy:3.2
    user: haproxy
    volumes: [./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    # Publish on loopback only, because these gateways run without --keys.
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:9080:9080"]
    depends_on: [gateway-1, gateway-2]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    user: nobody
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/rules.yml:/etc/prometheus/rules.yml:ro
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    user: "472"
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/stayline.json
    volumes:
      - ./deploy/grafana/datasources.yml:/etc/grafana/provisioning/datasources/stayline.yml:ro
      - ./deploy/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/stayline.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/stayline.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

  gpu-worker: &gpu-worker
    <<: *stayline
    profiles: [gpu]
    build: {context: ., args: {EXTRAS: "[voice]"}}
    # Without the option, a worker whose GPU driver is broken would run on the CPU.
    command: [worker, --adapter=voice, --option=device=cuda]
    volumes: [models:/home/stayline/.cache]
    deploy: &one-gpu
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  vllm:
    image: vllm/vllm-openai:v0.11.0
    profiles: [vllm]
    user: "10001"
    command:
      - --model=Qwen/Qwen3-4B-Instruct-2507
      - --max-model-len=8192
      # Leave room on the same GPU for the worker's Whisper.
      - --gpu-memory-utilization=0.7
      - --enable-prefix-caching
      - --enable-auto-tool-choice
      - --tool-call-parser=hermes
    environment: {HOME: /tmp, USER: vllm, VLLM_NO_USAGE_STATS: "1"}
    shm_size: 2gb
    volumes: [vllm:/tmp]
    deploy: *one-gpu
    restart: unless-stopped

  vllm-worker:
    <<: *gpu-worker
    profiles: [vllm]
    command:
      - worker
      - --adapter=voice
      - --option=device=cuda
      - --option=chat_url=http://vllm:8000/v1
      - --option=chat=Qwen/Qwen3-4B-Instruct-2507

  redis-replica:
    <<: *redis
    profiles: [sentinel]
    command: [redis-server, --appendonly, "yes", --maxmemory, 1gb, --maxmemory-policy, noeviction,
              --replicaof, 172.28.90.10, "6379"]
    volumes: [redis-replica:/data]
    networks: {default: {ipv4_address: 172.28.90.11}}
  sentinel-1: *sentinel
  sentinel-2: *sentinel
  sentinel-3: *sentinel

networks:
  default:
    ipam:
      config: [{subnet: 172.28.90.0/24, ip_range: 172.28.90.128/25}]

volumes:
  redis:
  redis-replica:
  models:
  vllm:
