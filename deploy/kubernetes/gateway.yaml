apiVersion: apps/v1
kind: Deployment
metadata:
  name: stayline-gateway
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: stayline-gateway}
  template:
    metadata:
      labels: {app: stayline-gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9080"}
    spec:
      # The preStop sleep, plus the default --drain-timeout of an hour, plus 10 s.
      terminationGracePeriodSeconds: 3615
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: stayline-gateway}
      containers:
        - name: gateway
          image: stayline
          args:
            - gateway
            - --host=0.0.0.0
            - --admin-host=0.0.0.0
            - --keys=/etc/stayline/keys.toml
            - --default-model=voice
            - --max-event-size=262144
            - --log-format=json
          env:
            - name: STAYLINE_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          envFrom:
            - secretRef: {name: stayline}
          ports:
            - {name: calls, containerPort: 8080}
            - {name: admin, containerPort: 9080}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Wait until the pod leaves the Service, so that clients resume on another pod.
            preStop:
              sleep: {seconds: 5}
          # No CPU limit, because throttling causes gaps in the audio.
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /etc/stayline, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: stayline-keys}
---
apiVersion: v1
kind: Service
metadata:
  name: stayline
spec:
  selector: {app: stayline-gateway}
  ports:
    - {name: calls, port: 8080, targetPort: calls}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stayline-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: stayline-gateway}
