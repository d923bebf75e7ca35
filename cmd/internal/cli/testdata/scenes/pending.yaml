# A rollout in which the new pod waits for the old one's volume.
apiVersion: apps/v1
kind: Deployment
metadata: {name: pg, namespace: db}
spec:
  selector: {matchLabels: {app: pg}}
  template:
    metadata: {labels: {app: pg}}
    spec: {containers: [{name: main, image: "postgres:17"}]}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata:
  name: pg-old
  namespace: db
  ownerReferences: [{apiVersion: apps/v1, kind: Deployment, name: pg, uid: pg, controller: true}]
spec:
  selector: {matchLabels: {app: pg}}
  template:
    metadata: {labels: {app: pg}}
    spec: {containers: [{name: main, image: "postgres:17"}]}
---
apiVersion: v1
kind: Pod
metadata:
  name: pg-old-x
  namespace: db
  ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: pg-old, uid: pg-old, controller: true}]
spec:
  nodeName: n1
  containers: [{name: main, image: "postgres:17"}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: rollout}}]
status: {phase: Running}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata:
  name: pg-new
  namespace: db
  ownerReferences: [{apiVersion: apps/v1, kind: Deployment, name: pg, uid: pg, controller: true}]
spec:
  selector: {matchLabels: {app: pg}}
  template:
    metadata: {labels: {app: pg}}
    spec: {containers: [{name: main, image: "postgres:17"}]}
---
apiVersion: v1
kind: Pod
metadata:
  name: pg-new-x
  namespace: db
  ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: pg-new, uid: pg-new, controller: true}]
spec:
  nodeName: n1
  containers: [{name: main, image: "postgres:17"}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: rollout}}]
---
apiVersion: v1
kind: Pod
metadata: {name: backup, namespace: db}
spec:
  nodeName: n1
  containers: [{name: main, image: restic, volumeMounts: [{name: data, mountPath: /data, readOnly: true}]}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: standby}}]
---
# A true reader on the writer's node, which the fence lets in.
apiVersion: v1
kind: Pod
metadata: {name: reader, namespace: db}
spec:
  nodeName: n1
  containers: [{name: main, image: restik}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: standby, readOnly: true}}]
status:
  phase: Pending
  containerStatuses:
    - {name: main, image: restik, imageID: "", ready: false, restartCount: 0, state: {waiting: {reason: ErrImagePull, message: not found}}}
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttachment
metadata: {name: csi-stranded}
spec: {attacher: disk.csi.test, nodeName: n3, source: {persistentVolumeName: pv-stranded}}
---
apiVersion: v1
kind: Event
metadata: {name: no-disk.1, namespace: db}
involvedObject: {kind: Pod, namespace: db, name: no-disk}
type: Warning
reason: FailedMount
lastTimestamp: "2026-03-14T08:59:00Z"
message: 'MountVolume.SetUp failed for volume "pv-disk" : rpc error: code = FailedPrecondition desc = /mnt/disk 1 is not a mount point'
