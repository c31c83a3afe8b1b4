# The pods are like those of ../worker.yaml, whose comments give the reasons.
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: stayline-stt}
    spec:
      strategy: &strategy
        rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
      selector:
        matchLabels: {app: stayline-stt}
      template:
        metadata:
          labels: {app: stayline-stt, role: stayline-pool}
          annotations: &scraped {prometheus.io/scrape: "true", prometheus.io/port: "9081"}
        spec: &pod
          terminationGracePeriodSeconds: 130
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          volumes:
            - {name: home, emptyDir: {}}
            - {name: tmp, emptyDir: {}}
          containers:
            - &container
              name: worker
              image: stayline-voice
              args: [worker, --adapter=stt, --option=device=cuda, --slots=16, --drain-timeout=120]
              env:
                - {name: STAYLINE_ADMIN_HOST, value: 0.0.0.0}
                - {name: STAYLINE_LOG_FORMAT, value: json}
                - name: STAYLINE_NAME
                  valueFrom: {fieldRef: {fieldPath: metadata.name}}
                - name: STAYLINE_REDIS
                  valueFrom: {secretKeyRef: {name: stayline, key: STAYLINE_REDIS}}
              ports:
                - {name: admin, containerPort: 9081}
              startupProbe:
                httpGet: {path: /readyz, port: admin}
                periodSeconds: 5
                failureThreshold: 240
              readinessProbe:
                httpGet: {path: /readyz, port: admin}
                periodSeconds: 5
              livenessProbe:
                httpGet: {path: /healthz, port: admin}
                periodSeconds: 15
                timeoutSeconds: 10
                failureThreshold: 5
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 16Gi, nvidia.com/gpu: "1"}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: home, mountPath: /home/stayline}
                - {name: tmp, mountPath: /tmp}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: stayline-chat}
    spec:
      strategy: *strategy
      selector:
        matchLabels: {app: stayline-chat}
      template:
        metadata:
          labels: {app: stayline-chat, role: stayline-pool}
          annotations: *scraped
        spec:
          <<: *pod
          containers:
            - <<: *container
              args: [worker, --adapter=chat, --option=device=cuda, --slots=32, --drain-timeout=120]

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: stayline-tts}
    spec:
      strategy: *strategy
      selector:
        matchLabels: {app: stayline-tts}
      template:
        metadata:
          labels: {app: stayline-tts, role: stayline-pool}
          annotations: *scraped
        spec:
          <<: *pod
          containers:
            - <<: *container
              args: [worker, --adapter=tts, --option=replicas=4, --slots=8, --drain-timeout=120]
              resources:
                requests: {cpu: "4", memory: 2Gi}
                limits: {memory: 4Gi}

  - apiVersion: policy/v1
    kind: PodDisruptionBudget
    metadata: {name: stayline-pools}
    spec:
      maxUnavailable: 1
      selector:
        matchLabels: {role: stayline-pool}
