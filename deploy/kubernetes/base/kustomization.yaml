apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [cache.yaml, precompile.yaml, replicas.yaml, scaling.yaml, network.yaml]
configMapGenerator:
  - name: warmkiln
    files: [warmkiln.toml]
patches:
  - path: confinement.yaml
    target: {kind: Deployment|StatefulSet|Job}
