# Copy this folder beside itself, and make it yours.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: warmkiln
resources: [../base]
components:
  - ../../envoy # or ../../istio
  # - ../cuda
  # - ../models
  # - ../jobs
  # - ../callers
images:
  - {name: warmkiln-server, newName: your-registry/warmkiln-server, newTag: 0.1.0}
  - {name: warmkiln-builder, newName: your-registry/warmkiln-builder, newTag: 0.1.0}
# With your own copy of ../base/warmkiln.toml:
# configMapGenerator: [{name: warmkiln, behavior: replace, files: [warmkiln.toml]}]
patches:
  # An engine fits one instruction set or GPU architecture, so the Job and the replicas need like nodes.
  - target: {kind: Deployment|Job, labelSelector: "app.kubernetes.io/component in (replica, precompile)"}
    patch: |
      - op: add
        path: /spec/template/spec/nodeSelector
        value: {node.kubernetes.io/instance-type: your-instance-type}
