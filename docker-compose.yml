# Calls go to ws://127.0.0.1:8080, and Prometheus is at http://127.0.0.1:9090.
# With real models: EXTRAS='[voice]' ADAPTER=voice docker compose up --build
name: stayline

x-stayline: &stayline
  build:
    context: .
    args:
      EXTRAS: ${EXTRAS:-}
  environment:
    STAYLINE_REDIS: redis://redis:6379
    STAYLINE_ADMIN_HOST: 0.0.0.0
    STAYLINE_LOG_FORMAT: json
  depends_on:
    redis:
      condition: service_healthy
  # As process 1, a server would ignore the signals that it has no handler for.
  init: true
  restart: unless-stopped
  # Longer than --drain-timeout and the exit that follows it.
  stop_grace_period: 35s

services:
  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes: [redis:/data]
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 1s
      retries: 30
    restart: unless-stopped

  gateway-1: &gateway
    <<: *stayline
    command: [gateway, --host=0.0.0.0, --no-auth, "--default-model=${ADAPTER:-parrot}"]
  gateway-2: *gateway

  worker:
    <<: *stayline
    command: [worker, "--adapter=${ADAPTER:-parrot}"]
    volumes: [models:/home/stayline/.cache]
    deploy:
      replicas: 2

  proxy:
    image: haproxy:3.2
    volumes: [./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    # On loopback, since these gateways run without --keys.
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [gateway-1, gateway-2]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: [./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

volumes:
  redis:
  models:
