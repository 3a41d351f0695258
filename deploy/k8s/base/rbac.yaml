apiVersion: v1
kind: ServiceAccount
metadata:
  name: trainer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: trainer
rules:
  # To find the pods.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  # To say why some are missing.
  - {apiGroups: [""], resources: [services], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list]}
  # Only for `max_replicas`.
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: ["simulator"], verbs: [get, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [simulator-scale], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: trainer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trainer}
subjects:
  - {kind: ServiceAccount, name: trainer}
