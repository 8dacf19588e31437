apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmkiln-envoy
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: proxy}
spec:
  replicas: 2
  selector: {matchLabels: *labels}
  template:
    metadata:
      labels: {<<: *labels, warmkiln-client: "true", warmkiln-cache-client: "true"}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 330
      securityContext: {runAsNonRoot: true, runAsUser: 101, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: envoy
          image: envoyproxy/envoy:v1.40.2
          command: [envoy, --config-path, /etc/envoy/envoy.yaml, --disable-hot-restart]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
            - {name: grpc-cache, containerPort: 50052}
          readinessProbe: {tcpSocket: {port: grpc}, periodSeconds: 2}
          # Envoy drops its calls on SIGTERM. This lets those under way finish first.
          lifecycle: {preStop: {sleep: {seconds: 300}}}
          resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 2Gi}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts: [{name: config, mountPath: /etc/envoy}]
      volumes: [{name: config, configMap: {name: warmkiln-envoy}}]
---
apiVersion: v1
kind: Service
metadata:
  name: warmkiln-envoy
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: proxy}
spec:
  selector: *labels
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
    - {name: http, port: 8080, appProtocol: http}
    - {name: grpc-cache, port: 50052, appProtocol: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmkiln-envoy
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: proxy}
spec:
  maxUnavailable: 1
  selector: {matchLabels: *labels}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmkiln-envoy
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: proxy}
spec:
  podSelector: {matchLabels: *labels}
  policyTypes: [Ingress]
  ingress:
    - from: [{namespaceSelector: {}, podSelector: {matchLabels: {warmkiln-client: "true"}}}]
      ports: [{port: 50051}, {port: 8080}]
    - from: [{podSelector: {matchLabels: {warmkiln-cache-client: "true"}}}]
      ports: [{port: 50052}]
---
# Envoy asks /readyz whether a replica's gateway should get requests.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmkiln-envoy-probes
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: proxy}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: replica}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: *labels}}]
      ports: [{port: 9090}]
