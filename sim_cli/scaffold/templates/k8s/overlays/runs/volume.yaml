apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: @volume
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 5Gi}
