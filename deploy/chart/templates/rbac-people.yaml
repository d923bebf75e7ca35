# Bind it to whoever runs `verify`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "csi-fence.metadata" (list . "csi-fence-reader") }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
---
# Bind it to whoever changes records, with `maintenance`, `mode` or `release`, and is no cluster admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "csi-fence.metadata" (list . "csi-fence-operator") }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [csi-fence.io], resources: [records], verbs: [administer]}
