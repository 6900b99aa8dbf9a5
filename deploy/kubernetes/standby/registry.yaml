apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: registry
  namespace: shuffled
spec:
  replicas: 2
  # A standby is never ready, so neither the start nor an upgrade may wait for that.
  podManagementPolicy: Parallel
  updateStrategy:
    type: OnDelete
  volumeClaimTemplates: null
  template:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: shuffled
                  app.kubernetes.io/component: registry
      containers:
        - name: registry
          env:
            - name: SHUFFLED_JOURNAL
              valueFrom:
                secretKeyRef:
                  name: shuffled
                  key: journal
            - name: SHUFFLED_REGISTRY
              value: registry:7733
          readinessProbe:
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 1
          volumeMounts: null
