# Callers, in any namespace, need the label warmkiln-client=true.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmkiln
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: replica}
spec:
  podSelector: {matchLabels: *labels}
  policyTypes: [Ingress]
  ingress:
    - from: [{namespaceSelector: {}, podSelector: {matchLabels: {warmkiln-client: "true"}}}]
      ports: [{port: 50051}, {port: 8080}]
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
      ports: [{port: 9090}, {port: 15020}] # the second is where Istio's sidecar passes metrics on
---
# Whoever can write to the cache can run code on every replica, so only this namespace may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmkiln-cache
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: cache}
spec:
  podSelector: {matchLabels: *labels}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {warmkiln-cache-client: "true"}}}]
      ports: [{port: 50052}]
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
      ports: [{port: 9090}, {port: 15020}]
