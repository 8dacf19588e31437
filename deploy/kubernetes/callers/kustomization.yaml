# Tokens for named callers, from the Secret warmkiln-callers: a key for each, and `operator`.
# Add tables like those of callers.toml to your warmkiln.toml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, labelSelector: app.kubernetes.io/component=replica}
    patch: |
      kind: any
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: warmkiln
                # These also keep out anyone with no token, if the tables are forgotten.
                env:
                  - {name: WARMKILN_COMPILE_TOKEN_FILE, value: /etc/warmkiln-callers/operator}
                  - {name: WARMKILN_RELOAD_TOKEN_FILE, value: /etc/warmkiln-callers/operator}
                volumeMounts: [{name: callers, mountPath: /etc/warmkiln-callers, readOnly: true}]
            volumes: [{name: callers, secret: {secretName: warmkiln-callers}}]
