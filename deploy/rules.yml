# docs/guides/operations.md lists the remedy for each alert.
# The stayline_fleet_* series come from one gateway at a time. Aggregate them with `max`, not
# `sum`, because two gateways can both report for one scrape when the reporter changes.
groups:
  - name: stayline-capacity
    rules:
      - record: model_state:stayline_fleet_sessions:max
        expr: max by (model, state) (stayline_fleet_sessions)
      # The autoscalers' metrics. The ratio includes queued sessions, so it can exceed 1.
      - record: model:stayline_queue_wait_seconds:max1m
        expr: max by (model) (max_over_time(stayline_fleet_queue_oldest_seconds[1m]))
      - record: model:stayline_slots_in_use:ratio
        expr: |
          sum by (model) (model_state:stayline_fleet_sessions:max)
            / clamp_min(max by (model) (stayline_fleet_slots), 1)

      - alert: StaylineNoWorkers
        expr: max by (model) (stayline_fleet_slots) == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "No worker serves {{ $labels.model }}"
      - alert: StaylineSlotsNearlyFull
        expr: model:stayline_slots_in_use:ratio > 0.85
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.model }} uses {{ $value | humanizePercentage }} of its slots"
      - alert: StaylineCallsRefused
        expr: |
          sum(rate(stayline_gateway_opens_total{
            outcome=~"resource_exhausted|gateway_overloaded|redis_unavailable"}[5m]))
            / sum(rate(stayline_gateway_opens_total[5m])) > 0.02
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of new calls are refused"

  - name: stayline-calls
    rules:
      # Merge into one series, so that no end is missed when the reporting gateway changes.
      - record: model_outcome:stayline_fleet_ends:max
        expr: max by (model, outcome) (stayline_fleet_ends_total)
      - alert: StaylineCallsDropped
        expr: |
          increase(model_outcome:stayline_fleet_ends:max{
            outcome=~"worker_unavailable|crash_loop|state_lost|input_backpressure|internal_error"
          }[5m]) > 0
        labels: {severity: page}
        annotations:
          summary: "Calls to {{ $labels.model }} were dropped with {{ $labels.outcome }}"
      # A separate alert, because Redis cannot count the end of a session whose lease it lost.
      - alert: StaylineStateLost
        expr: sum(increase(stayline_lost_tails_total{outcome="state_lost"}[5m])) > 0
        labels: {severity: page}
        annotations:
          summary: "Redis lost the state of live calls"
      - alert: StaylineResponsesFailing
        expr: |
          sum(rate(stayline_worker_responses_total{status="failed"}[5m]))
            / sum(rate(stayline_worker_responses_total[5m])) > 0.05
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of responses fail"
      - alert: StaylineSlowAnswers
        expr: |
          histogram_quantile(0.95,
            sum by (le) (rate(stayline_worker_first_audio_seconds_bucket[5m]))) > 1.5
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "The p95 time to first audio is over 1.5 s"

  - name: stayline-processes
    rules:
      - alert: StaylineFleetUnseen
        expr: absent(stayline_fleet_gateways)
        for: 3m
        labels: {severity: page}
        annotations:
          summary: "No gateway reports the fleet metrics"
      - alert: StaylineNoSpareGateway
        expr: max(stayline_fleet_gateways{state="serving"}) < 2
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "Calls have no second gateway to resume on"
      - alert: StaylineWorkerStuck
        expr: max by (model, state) (stayline_fleet_workers{state=~"hung|dead"}) > 0
        for: 2m
        labels: {severity: ticket}
        annotations:
          summary: "A worker of {{ $labels.model }} is {{ $labels.state }}"
      - alert: StaylineEventLoopLagging
        expr: |
          histogram_quantile(0.99,
            sum by (instance, le) (rate(stayline_event_loop_lag_seconds_bucket[5m]))) > 0.05
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} delays frames by over 50 ms"

  - name: stayline-webhooks
    rules:
      - alert: StaylineWebhooksLate
        expr: max(stayline_fleet_webhook_oldest_seconds) > 300
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: "A webhook has not been delivered for over 5 minutes"
      - alert: StaylineWebhooksDropped
        expr: max(increase(stayline_fleet_webhooks_dropped_total[10m])) > 0
        labels: {severity: page}
        annotations:
          summary: "Webhooks were given up, so the records of some calls are lost"

  - name: stayline-redis
    rules:
      - alert: StaylineRedisUnreachable
        expr: sum by (instance) (rate(stayline_redis_failures_total{link="feed"}[1m])) > 0
        for: 90s
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} keeps losing its connection to Redis"
      - alert: StaylineRedisRefusing
        expr: |
          sum by (code) (rate(stayline_redis_errors_total{code=~"OOM|NOPERM|NOREPLICAS"}[1m])) > 0
        for: 90s
        labels: {severity: page}
        annotations:
          summary: "Redis refuses commands with {{ $labels.code }}"
      - alert: StaylineRedisSlow
        expr: |
          histogram_quantile(0.99,
            sum by (le) (rate(stayline_redis_call_seconds_bucket{link="write"}[5m]))) > 0.02
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "The p99 time of a write to Redis is over 20 ms"
