# One GPU for each replica, and for the Job. Use the images that were built with DEVICE=cuda.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment|Job, labelSelector: "app.kubernetes.io/component in (replica, precompile)"}
    patch: |
      kind: any
      metadata: {name: any}
      spec:
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: warmkiln
                # Not `auto`, which would take the CPU if the driver were missing.
                env: [{name: WARMKILN_DEVICE, value: cuda}]
                resources: {limits: {nvidia.com/gpu: 1}}
