apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: registry
  namespace: shuffled
spec:
  template:
    spec:
      containers:
        - name: registry
          env:
            - name: SHUFFLED_LEASE  # for a new pod to pull its image and start
              value: "180"
