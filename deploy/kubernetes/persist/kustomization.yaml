# Adds --persist to ../cluster, so that the nodes keep their data on their hosts' disks.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - data.yaml
patches:
  - path: nodes.yaml
  - path: registry.yaml
