# A patch for every Deployment.
- {op: add, path: /spec/template/spec/automountServiceAccountToken, value: false}
- {op: add, path: /spec/template/spec/enableServiceLinks, value: false}
- {op: add, path: /spec/template/spec/volumes, value: [{name: tmp, emptyDir: {}}]}
- {op: add, path: /spec/template/spec/containers/0/volumeMounts, value: [{name: tmp, mountPath: /tmp}]}
- op: add
  path: /spec/template/spec/containers/0/securityContext
  value:
    runAsNonRoot: true
    runAsUser: 65534
    runAsGroup: 65534
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
