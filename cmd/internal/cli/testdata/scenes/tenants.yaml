# dba may read one namespace. verifier may also read the records.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: team, namespace: db}
rules: [{apiGroups: ["", apps, batch], resources: ["*"], verbs: [get, list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: team, namespace: db}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: team}
subjects: [{kind: User, name: dba}, {kind: User, name: verifier}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: reader, namespace: csi-fence-system}
rules: [{apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: reader, namespace: csi-fence-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: reader}
subjects: [{kind: User, name: verifier}]
