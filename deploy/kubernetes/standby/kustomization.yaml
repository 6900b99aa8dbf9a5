# Gives ../cluster a standby registry. The Secret `shuffled` needs the key `journal`, with the URL of
# a PostgreSQL database. Only the leader is ready, so the Service leads to it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: registry.yaml
