# One volume at /models, with the folders checkpoints/, loras/ and embeddings/.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - target: {kind: Deployment|Job, labelSelector: "app.kubernetes.io/component in (replica, precompile)"}
    patch: |
      kind: any
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: warmkiln
                env: [{name: WARMKILN_MODEL_DIR, value: /models}]
                volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
            volumes:
              - {name: models, persistentVolumeClaim: {claimName: warmkiln-models, readOnly: true}}
