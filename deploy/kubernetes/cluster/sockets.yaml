# A folder on each host, through which the pods there find their node's shared memory.
#
# It is a volume and a claim, as the `restricted` level forbids a hostPath in a pod. Pods mount only
# the subPath `shuffled`, which the kubelet creates with the mode of /dev/shm. So a node can write
# there without root. The folder holds sockets and no data.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: shuffled-sockets
spec:
  storageClassName: ""
  accessModes: [ReadWriteMany]
  capacity:
    storage: 1Mi
  claimRef:
    namespace: shuffled
    name: sockets
  hostPath:
    path: /dev/shm
    type: Directory
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sockets
spec:
  storageClassName: ""
  volumeName: shuffled-sockets
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Mi
