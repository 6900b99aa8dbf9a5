# The folder `shuffled` in this path, on each host. The kubelet creates it with the mode of the
# path, so a path that not everyone may write to needs that folder made for user 7733 beforehand.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: shuffled-data
spec:
  storageClassName: ""
  accessModes: [ReadWriteMany]
  capacity:
    storage: 21Gi
  claimRef:
    namespace: shuffled
    name: data
  hostPath:
    path: /var/tmp
    type: Directory
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data
  namespace: shuffled
spec:
  storageClassName: ""
  volumeName: shuffled-data
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 21Gi
