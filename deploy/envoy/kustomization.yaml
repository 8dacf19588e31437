# For a cluster with no mesh. Callers use warmkiln-envoy:50051, or :8080 for HTTP.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [proxy.yaml]
configMapGenerator:
  - name: warmkiln-envoy
    files: [envoy.yaml]
