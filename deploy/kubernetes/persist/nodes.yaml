apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node
  namespace: shuffled
spec:
  # A successor can take over a folder only once the node before it has ended.
  updateStrategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      containers:
        - name: node
          env:
            - name: SHUFFLED_PERSIST
              value: "true"
          volumeMounts:
            - name: spill
              mountPath: /var/lib/shuffled
              subPath: shuffled
      volumes:
        - name: spill
          emptyDir: null
          persistentVolumeClaim:
            claimName: data
