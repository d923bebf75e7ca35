# It has ended, its node was removed, and an operator's finalizer keeps it.
apiVersion: v1
kind: Pod
metadata: {name: done, namespace: db, deletionTimestamp: "2026-03-14T08:00:00Z", finalizers: [operator.test/backup]}
spec:
  nodeName: n9
  containers: [{name: main, image: "postgres:17"}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: done}}]
status: {phase: Succeeded}
---
# Its node is unreachable, and it may still write.
apiVersion: v1
kind: Pod
metadata: {name: cut-off, namespace: db, deletionTimestamp: "2026-03-14T08:00:00Z", finalizers: [operator.test/backup]}
spec:
  nodeName: n3
  containers: [{name: main, image: "postgres:17"}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: cut-off}}]
status: {phase: Running}
---
# The same on a volume that nothing fences.
apiVersion: v1
kind: Pod
metadata: {name: on-host, namespace: db, deletionTimestamp: "2026-03-14T08:00:00Z", finalizers: [operator.test/backup]}
spec:
  nodeName: n3
  containers: [{name: main, image: "postgres:17"}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: on-host}}]
status: {phase: Running}
---
# Its node is well, and kubelet has yet to stop it.
apiVersion: v1
kind: Pod
metadata: {name: hung, namespace: db, deletionTimestamp: "2026-03-14T08:00:00Z", finalizers: []}
spec:
  nodeName: n1
  containers: [{name: main, image: "postgres:17"}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: hung}}]
status: {phase: Running}
