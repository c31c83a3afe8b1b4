apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm
spec:
  serviceName: vllm
  # kustomization.yaml names each replica. Change both together.
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      # The service's variable VLLM_PORT would be taken for one of vLLM's own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.11.0
          args:
            - --model=Qwen/Qwen3-4B-Instruct-2507
            - --max-model-len=8192
            - --enable-prefix-caching
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
          env:
            - {name: HOME, value: /tmp}
            - {name: USER, value: vllm}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  clusterIP: None
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vllm
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: vllm}
