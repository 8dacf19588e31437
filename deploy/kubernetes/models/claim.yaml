apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: warmkiln-models
  labels: {app.kubernetes.io/name: warmkiln, app.kubernetes.io/component: models}
spec:
  # Every node reads it while you add files. Patch in a storageClassName that can do that.
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 200Gi}}
