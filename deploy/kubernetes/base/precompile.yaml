# It must run on the same kind of node as the replicas. A Job cannot be changed, so delete the last one first.
apiVersion: batch/v1
kind: Job
metadata:
  name: warmkiln-precompile
  labels: &labels {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: precompile}
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 14400
  template:
    metadata:
      labels: {<<: *labels, warmkiln-cache-client: "true"}
    spec:
      restartPolicy: Never
      containers:
        - name: warmkiln
          image: warmkiln-builder
          args:
            - precompile
            - --from-traffic=32
            - --pin
            - --config=/etc/warmkiln/warmkiln.toml
            - --cache-token-file=/etc/warmkiln-tokens/write
          resources: {requests: {cpu: "4", memory: 16Gi}, limits: {cpu: "4", memory: 16Gi}}
          volumeMounts: [{name: config, mountPath: /etc/warmkiln, readOnly: true}]
      volumes:
        - {name: config, configMap: {name: warmkiln}}
        - {name: data, emptyDir: {}}
        - name: tokens
          secret: {secretName: warmkiln-cache-tokens, items: [{key: write, path: write}]}
