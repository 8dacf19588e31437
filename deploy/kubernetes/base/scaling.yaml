apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: warmkiln
  labels: {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: replica}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: warmkiln}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # Queued and running, as those that run also wait for the device. CPU says nothing: one request
    # takes all of it. ../prometheus-adapter.yaml offers the metric.
    - type: Pods
      pods:
        metric: {name: warmkiln_requests}
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmkiln
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: replica}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: *labels}
