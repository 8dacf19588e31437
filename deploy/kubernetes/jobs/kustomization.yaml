# Jobs in your PostgreSQL, their results in your bucket, and more replicas while jobs wait.
# The Secret warmkiln-jobs has WARMKILN_RESULTS_STORE, and the PG* and AWS_* variables.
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
                # Not from the Secret, where an empty value would mean SQLite. PG* give the rest.
                env: [{name: WARMKILN_JOBS_DATABASE, value: "postgresql://"}]
                envFrom: [{secretRef: {name: warmkiln-jobs}}]
  # External, as it is one count for the whole fleet. ../prometheus-adapter.yaml offers it.
  - target: {kind: HorizontalPodAutoscaler, name: warmkiln}
    patch: |
      - op: add
        path: /spec/metrics/-
        value:
          type: External
          external:
            metric: {name: warmkiln_jobs_waiting}
            target: {type: AverageValue, averageValue: "8"}
