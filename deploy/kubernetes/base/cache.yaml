apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: warmkiln-cache
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: cache}
spec:
  replicas: 1 # more need a shared --store on S3
  serviceName: warmkiln-cache
  selector: {matchLabels: *labels}
  template:
    metadata:
      labels: *labels
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      containers:
        - name: warmkiln
          image: warmkiln-server
          args:
            - cache
            - serve
            - --listen=0.0.0.0:50052
            - --metrics-listen=0.0.0.0:9090
            - --log-format=json
            - --max-size=20GiB
            - --plaintext # the network policy admits only replicas; add TLS or a mesh to encrypt
            - --read-token-file=/etc/warmkiln-tokens/read
            - --write-token-file=/etc/warmkiln-tokens/write
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: metrics, containerPort: 9090}
          startupProbe: {grpc: {port: 50052}, periodSeconds: 2, failureThreshold: 300}
          readinessProbe: {grpc: {port: 50052}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50052, service: liveness}, timeoutSeconds: 5, failureThreshold: 6}
          resources: {requests: {cpu: 250m, memory: 512Mi}, limits: {memory: 2Gi}}
      volumes:
        - {name: tokens, secret: {secretName: warmkiln-cache-tokens}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 30Gi}} # room for uploads beyond --max-size
---
apiVersion: v1
kind: Service
metadata:
  name: warmkiln-cache
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: cache}
spec:
  selector: *labels
  ports: [{name: grpc, port: 50052, appProtocol: grpc}]
