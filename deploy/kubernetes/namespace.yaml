apiVersion: v1
kind: Namespace
metadata:
  name: aenvd
  labels:
    # For the nodes. The other pods meet the restricted standard.
    pod-security.kubernetes.io/enforce: privileged
