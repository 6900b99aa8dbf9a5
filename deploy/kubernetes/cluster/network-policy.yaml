# Who may connect to the registry and the nodes. All of them need the token as well.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shuffled
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shuffled
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 7733
      from:
        # Each other.
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: shuffled
        # Clients: the label must be on the pod and on its namespace.
        - namespaceSelector:
            matchLabels:
              shuffled-client: "true"
          podSelector:
            matchLabels:
              shuffled-client: "true"
        # Prometheus, for /metrics.
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
          podSelector:
            matchLabels:
              app.kubernetes.io/name: prometheus
