# See docs/deploy/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: aenvd

resources:
  - namespace.yaml
  - redis.yaml
  - scheduler.yaml
  - gateway.yaml
  - node.yaml

patches:
  - {path: unprivileged.yaml, target: {kind: Deployment}}

# For volumes, which need a storage class with ReadWriteMany:
# components: [volumes]

images:
  # Where you pushed the image. This name resolves nowhere, so no stranger's image can be pulled.
  - {name: aenvd, newName: registry.invalid/aenvd, newTag: latest}

configMapGenerator:
  - {name: node, files: [node.toml]}

secretGenerator:
  # deploy/make-secrets writes it.
  - {name: secrets, envs: [secrets.env]}
