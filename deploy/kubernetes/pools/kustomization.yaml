# Moves the three stages out of the voice workers, into pools that scale separately.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - workers.yaml
  - autoscalers.yaml
patches:
  - target: {kind: Deployment, name: stayline-worker}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args
        value:
          - worker
          - --adapter=voice
          - --option=stt_pool=stt
          - --option=chat_pool=chat
          - --option=tts_pool=tts
          - --slots=40
          - --admin-host=0.0.0.0
          - --drain-timeout=120
          - --log-format=json
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: "1", memory: 1Gi}, limits: {memory: 2Gi}}
