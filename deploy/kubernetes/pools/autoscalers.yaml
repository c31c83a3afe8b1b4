# Each pool grows when over 70% of its slots are in use, or when a request has waited for 0.2 s.
apiVersion: v1
kind: List
items:
  - apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    metadata: {name: stayline-stt}
    spec:
      scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: stayline-stt}
      minReplicas: 4
      maxReplicas: 32
      metrics:
        - type: External
          external:
            metric: {name: stayline_slots_in_use, selector: {matchLabels: {model: stt}}}
            target: {type: Value, value: 700m}
        - type: External
          external:
            metric: {name: stayline_queue_wait_seconds, selector: {matchLabels: {model: stt}}}
            target: {type: Value, value: 200m}
      behavior: &behavior
        # A wait can be many times its target, and a new pod takes minutes to load its model.
        scaleUp:
          policies:
            - {type: Percent, value: 50, periodSeconds: 180}
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  - apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    metadata: {name: stayline-chat}
    spec:
      scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: stayline-chat}
      minReplicas: 4
      maxReplicas: 32
      metrics:
        - type: External
          external:
            metric: {name: stayline_slots_in_use, selector: {matchLabels: {model: chat}}}
            target: {type: Value, value: 700m}
        - type: External
          external:
            metric: {name: stayline_queue_wait_seconds, selector: {matchLabels: {model: chat}}}
            target: {type: Value, value: 200m}
      behavior: *behavior
  - apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    metadata: {name: stayline-tts}
    spec:
      scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: stayline-tts}
      minReplicas: 4
      maxReplicas: 32
      metrics:
        - type: External
          external:
            metric: {name: stayline_slots_in_use, selector: {matchLabels: {model: tts}}}
            target: {type: Value, value: 700m}
        - type: External
          external:
            metric: {name: stayline_queue_wait_seconds, selector: {matchLabels: {model: tts}}}
            target: {type: Value, value: 200m}
      behavior: *behavior
