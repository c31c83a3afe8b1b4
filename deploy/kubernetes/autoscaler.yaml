# Keeps 70% of the model's slots in use. The metric is a rule of deploy/rules.yml, which
# prometheus-adapter serves with the values in prometheus-adapter.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: stayline-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: stayline-worker}
  # With fewer than four, 30% of the slots are less than one worker has.
  minReplicas: 4
  maxReplicas: 32
  metrics:
    - type: External
      external:
        metric:
          name: stayline_slots_in_use
          selector:
            matchLabels: {model: voice}
        target: {type: Value, value: 700m}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
