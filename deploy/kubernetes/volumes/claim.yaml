apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: volumes
spec:
  # Its filesystem needs working locks, and no root squashing.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
