# Gives every node the same volume.store_path.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - target: {kind: DaemonSet, name: node}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: volumes, persistentVolumeClaim: {claimName: volumes}}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: volumes, mountPath: /var/lib/aenv/volumes}
