# examples/train_ddp.py on two pods, with its data in the cluster of ../cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shuffled
resources:
  - job.yaml
