# A registry, and a node on every host. docs/guides/containers.md says how to deploy them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shuffled
resources:
  - namespace.yaml
  - registry.yaml
  - sockets.yaml
  - nodes.yaml
  - network-policy.yaml
