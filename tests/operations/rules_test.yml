# Tests for promtool. Each alert is checked before it should fire, and again after.
rule_files: [../../deploy/rules.yml]
evaluation_interval: 15s

tests:
  - name: StaylineNoWorkers
    interval: 15s
    input_series:
      - series: 'stayline_fleet_slots{model="voice"}'
        values: 8x40 0x40
    alert_rule_test:
      - {eval_time: 11m, alertname: StaylineNoWorkers}
      - eval_time: 12m
        alertname: StaylineNoWorkers
        exp_alerts:
          - exp_labels: {severity: page, model: voice}
            exp_annotations: {summary: "No worker serves voice"}

  - name: StaylineSlotsNearlyFull
    interval: 15s
    input_series:
      - series: 'stayline_fleet_slots{model="voice"}'
        values: 20x80
      - series: 'stayline_fleet_sessions{model="voice", state="active"}'
        values: 16x80
      - series: 'stayline_fleet_sessions{model="voice", state="detached"}'
        values: 0x40 2x40
    alert_rule_test:
      - {eval_time: 15m, alertname: StaylineSlotsNearlyFull}
      - eval_time: 16m
        alertname: StaylineSlotsNearlyFull
        exp_alerts:
          - exp_labels: {severity: ticket, model: voice}
            exp_annotations: {summary: "voice uses 90% of its slots"}

  - name: StaylineCallsRefused
    interval: 15s
    input_series:
      - series: 'stayline_gateway_opens_total{outcome="ok"}'
        values: 0+9x80
      - series: 'stayline_gateway_opens_total{outcome="resource_exhausted"}'
        values: 0x40 1+1x40
    alert_rule_test:
      - {eval_time: 10m, alertname: StaylineCallsRefused}
      - eval_time: 18m
        alertname: StaylineCallsRefused
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "10% of new calls are refused"}

  - name: StaylineCallsDropped
    interval: 15s
    input_series:
      - series: 'stayline_fleet_ends_total{model="voice", outcome="client_close"}'
        values: 0+9x80
      - series: 'stayline_fleet_ends_total{model="voice", outcome="state_lost", instance="a"}'
        values: 0x40 stale
      - series: 'stayline_fleet_ends_total{model="voice", outcome="state_lost", instance="b"}'
        values: _x41 1x40
    alert_rule_test:
      - {eval_time: 10m, alertname: StaylineCallsDropped}
      - eval_time: 11m
        alertname: StaylineCallsDropped
        exp_alerts:
          - exp_labels: {severity: page, model: voice, outcome: state_lost}
            exp_annotations: {summary: "Calls to voice were dropped with state_lost"}

  - name: StaylineStateLost
    interval: 15s
    input_series:
      - series: 'stayline_lost_tails_total{outcome="rewritten"}'
        values: 0+1x80
      - series: 'stayline_lost_tails_total{outcome="state_lost"}'
        values: 0x40 1x40
    alert_rule_test:
      - {eval_time: 10m, alertname: StaylineStateLost}
      - eval_time: 11m
        alertname: StaylineStateLost
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "Redis lost the state of live calls"}

  - name: StaylineResponsesFailing
    interval: 15s
    input_series:
      - series: 'stayline_worker_responses_total{status="completed"}'
        values: 0+9x80
      - series: 'stayline_worker_responses_total{status="failed"}'
        values: 0x40 1+1x40
    alert_rule_test:
      - {eval_time: 10m, alertname: StaylineResponsesFailing}
      - eval_time: 18m
        alertname: StaylineResponsesFailing
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "10% of responses fail"}

  - name: StaylineSlowAnswers
    interval: 15s
    input_series:
      - series: 'stayline_worker_first_audio_seconds_bucket{le="1.5"}'
        values: 0+10x80 800+0x120
      - series: 'stayline_worker_first_audio_seconds_bucket{le="2.5"}'
        values: 0+10x200
      - series: 'stayline_worker_first_audio_seconds_bucket{le="+Inf"}'
        values: 0+10x200
    alert_rule_test:
      - {eval_time: 20m, alertname: StaylineSlowAnswers}
      - eval_time: 35m
        alertname: StaylineSlowAnswers
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "The p95 time to first audio is over 1.5 s"}

  - name: StaylineFleetUnseen
    interval: 15s
    input_series:
      - series: 'stayline_fleet_gateways{state="serving"}'
        values: 2x40 stale
    alert_rule_test:
      - {eval_time: 12m, alertname: StaylineFleetUnseen}
      - eval_time: 14m
        alertname: StaylineFleetUnseen
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "No gateway reports the fleet metrics"}

  - name: StaylineNoSpareGateway
    interval: 15s
    input_series:
      - series: 'stayline_fleet_gateways{state="serving"}'
        values: 2x40 1x40
    alert_rule_test:
      - {eval_time: 15m, alertname: StaylineNoSpareGateway}
      - eval_time: 16m
        alertname: StaylineNoSpareGateway
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "Calls have no second gateway to resume on"}

  - name: StaylineWorkerStuck
    interval: 15s
    input_series:
      - series: 'stayline_fleet_workers{model="voice", state="serving"}'
        values: 2x80
      - series: 'stayline_fleet_workers{model="voice", state="hung"}'
        values: 0x40 1x40
    alert_rule_test:
      - {eval_time: 12m, alertname: StaylineWorkerStuck}
      - eval_time: 13m
        alertname: StaylineWorkerStuck
        exp_alerts:
          - exp_labels: {severity: ticket, model: voice, state: hung}
            exp_annotations: {summary: "A worker of voice is hung"}

  - name: StaylineEventLoopLagging
    interval: 15s
    input_series:
      - series: 'stayline_event_loop_lag_seconds_bucket{instance="a", le="0.05"}'
        values: 0+10x80 800+0x120
      - series: 'stayline_event_loop_lag_seconds_bucket{instance="a", le="0.1"}'
        values: 0+10x200
      - series: 'stayline_event_loop_lag_seconds_bucket{instance="a", le="+Inf"}'
        values: 0+10x200
    alert_rule_test:
      - {eval_time: 20m, alertname: StaylineEventLoopLagging}
      - eval_time: 30m
        alertname: StaylineEventLoopLagging
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations: {summary: "a delays frames by over 50 ms"}

  - name: StaylineRedisUnreachable
    interval: 15s
    input_series:
      - series: 'stayline_redis_failures_total{instance="a", link="feed"}'
        values: 0x8 3x31 4+5x40
    alert_rule_test:
      - {eval_time: 3m, alertname: StaylineRedisUnreachable}
      - eval_time: 13m
        alertname: StaylineRedisUnreachable
        exp_alerts:
          - exp_labels: {severity: page, instance: a}
            exp_annotations: {summary: "a keeps losing its connection to Redis"}

  - name: StaylineRedisRefusing
    interval: 15s
    input_series:
      - series: 'stayline_redis_errors_total{code="MOVED"}'
        values: 0+1x80
      - series: 'stayline_redis_errors_total{code="OOM"}'
        values: 0x40 1+5x40
    alert_rule_test:
      - {eval_time: 10m, alertname: StaylineRedisRefusing}
      - eval_time: 13m
        alertname: StaylineRedisRefusing
        exp_alerts:
          - exp_labels: {severity: page, code: OOM}
            exp_annotations: {summary: "Redis refuses commands with OOM"}

  - name: StaylineRedisSlow
    interval: 15s
    input_series:
      - series: 'stayline_redis_call_seconds_bucket{link="write", le="0.02"}'
        values: 0+10x80 800+0x120
      - series: 'stayline_redis_call_seconds_bucket{link="write", le="0.05"}'
        values: 0+10x200
      - series: 'stayline_redis_call_seconds_bucket{link="write", le="+Inf"}'
        values: 0+10x200
    alert_rule_test:
      - {eval_time: 20m, alertname: StaylineRedisSlow}
      - eval_time: 30m
        alertname: StaylineRedisSlow
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "The p99 time of a write to Redis is over 20 ms"}

  - name: StaylineWebhooksLate
    interval: 1m
    input_series:
      - {series: stayline_fleet_webhook_oldest_seconds, values: 0+60x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: StaylineWebhooksLate}
      - eval_time: 10m
        alertname: StaylineWebhooksLate
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "A webhook has not been delivered for over 5 minutes"}

  - name: StaylineWebhooksDropped
    interval: 1m
    input_series:
      - {series: stayline_fleet_webhooks_dropped_total, values: 3+0x15 4+0x5}
    alert_rule_test:
      - {eval_time: 15m, alertname: StaylineWebhooksDropped}
      - eval_time: 18m
        alertname: StaylineWebhooksDropped
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "Webhooks were given up, so the records of some calls are lost"}

  - name: A session is counted once when two gateways report it
    input_series:
      - {series: 'stayline_fleet_slots{instance="a", model="voice"}', values: 8}
      - {series: 'stayline_fleet_slots{instance="b", model="voice"}', values: 8}
      - {series: 'stayline_fleet_sessions{instance="a", model="voice", state="active"}', values: 8}
      - {series: 'stayline_fleet_sessions{instance="b", model="voice", state="active"}', values: 8}
      - {series: 'stayline_fleet_sessions{instance="a", model="voice", state="queued"}', values: 2}
    promql_expr_test:
      - expr: model:stayline_slots_in_use:ratio
        exp_samples:
          - {labels: 'model:stayline_slots_in_use:ratio{model="voice"}', value: 1.25}
