apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmkiln
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: replica}
spec:
  selector: {matchLabels: *labels}
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}}
  progressDeadlineSeconds: 3600 # a new replica downloads its models
  template:
    metadata:
      labels: {<<: *labels, warmkiln-cache-client: "true"}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      # drain_delay_seconds, drain_seconds, and time to put jobs back: a kill costs each an attempt.
      terminationGracePeriodSeconds: 360
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      containers:
        - name: warmkiln
          image: warmkiln-server
          args:
            - serve
            - --config=/etc/warmkiln/warmkiln.toml
            - --cache-token-file=/etc/warmkiln-tokens/read
          env:
            # By default each Pod would keep its own jobs, which no other could answer for, and
            # which would go with it. See ../jobs.
            - {name: WARMKILN_JOBS_DATABASE, value: "none"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          # It is alive within seconds, and ready once its warm-up list is loaded.
          startupProbe: {grpc: {port: 50051, service: liveness}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50051, service: liveness}, timeoutSeconds: 10, failureThreshold: 6}
          # Its threads and its memory budget follow these limits.
          resources: {requests: {cpu: "4", memory: 16Gi}, limits: {cpu: "4", memory: 16Gi}}
          volumeMounts: [{name: config, mountPath: /etc/warmkiln, readOnly: true}]
      volumes:
        - {name: config, configMap: {name: warmkiln}}
        - {name: data, emptyDir: {}}
        - name: tokens
          secret: {secretName: warmkiln-cache-tokens, items: [{key: read, path: read}]}
---
# For a mesh. With none, a caller's connection stays on one replica.
apiVersion: v1
kind: Service
metadata:
  name: warmkiln
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: replica}
spec:
  selector: *labels
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
    - {name: http, port: 8080, appProtocol: http}
---
# Resolves to each ready replica, for Envoy.
apiVersion: v1
kind: Service
metadata:
  name: warmkiln-replicas
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: replica}
spec:
  clusterIP: None
  selector: *labels
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
    - {name: http, port: 8080, appProtocol: http}
