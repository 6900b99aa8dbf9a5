# A registry, and a node on every host. docs/operations.md says how to deploy and size them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shuffled
resources:
  - namespace.yaml
  - registry.yaml
  - nodes.yaml
  - network-policy.yaml
