# For Istio's sidecars. Callers use warmkiln:50051, or :8080 for HTTP.
# The Pods' gRPC readiness probes are its health checks.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [routing.yaml]
patches:
  # As a native sidecar, the proxy outlasts a replica's drain, and does not keep the Job from ending.
  - target: {kind: Deployment|StatefulSet|Job, labelSelector: app.kubernetes.io/name=warmkiln}
    patch: |
      kind: any
      metadata: {name: any}
      spec:
        template:
          metadata:
            labels: {sidecar.istio.io/inject: "true"}
            annotations: {sidecar.istio.io/nativeSidecar: "true"}
