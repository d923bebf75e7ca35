apiVersion: apps/v1
kind: Deployment
metadata: {name: pg}
spec:
  template:
    spec:
      containers: [{name: main, image: "postgres:17", volumeMounts: [{name: data, mountPath: /data}]}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: pg}}]
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: backup}
spec:
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        spec:
          containers: [{name: main, image: "app", volumeMounts: [{name: data, mountPath: /data, readOnly: true}]}]
          volumes: [{name: data, persistentVolumeClaim: {claimName: pg}}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: mongo}
spec:
  replicas: 3
  volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce]}}]
  template:
    spec:
      containers: [{name: main, image: "mongo:8", volumeMounts: [{name: data, mountPath: /data}]}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: repair}
spec:
  template:
    spec:
      containers: [{name: main, image: "app", volumeMounts: [{name: data, mountPath: /data}]}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: data-mongo-2}}]
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: report}
spec:
  jobTemplate:
    spec:
      template:
        spec:
          containers: [{name: main, image: "app", volumeMounts: [{name: data, mountPath: /data}]}]
          volumes: [{name: data, persistentVolumeClaim: {claimName: reports}}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: logs}
spec:
  template:
    spec:
      containers: [{name: main, image: "app", volumeMounts: [{name: data, mountPath: /data}]}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: logs}}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: maria}
spec: {accessModes: [ReadWriteMany], storageClassName: fast}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: maria}
spec:
  template:
    spec:
      containers: [{name: main, image: "bitnami/mariadb:11", volumeMounts: [{name: data, mountPath: /data}]}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: maria}}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: typo, annotations: {csi-fence.io/scope: nodes}}
spec: {accessModes: [ReadWriteOnce], storageClassName: fast}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: a}
spec:
  accessModes: [ReadWriteOnce]
  csi: {driver: disk.csi.test, volumeHandle: vol-1}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: a-restored}
spec:
  accessModes: [ReadWriteOnce]
  csi: {driver: disk.csi.test, volumeHandle: vol-1}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: export}
spec:
  accessModes: [ReadWriteOnce]
  nfs: {server: NAS, path: /exports/db/}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: export-by-csi}
spec:
  accessModes: [ReadWriteOnce]
  csi: {driver: nfs.csi.test, volumeHandle: x, volumeAttributes: {server: nas, share: /exports, subDir: db}}
---
apiVersion: v1
kind: Pod
metadata: {name: redis}
spec:
  containers: [{name: main, image: redis, volumeMounts: [{name: data, mountPath: /data}]}]
  volumes: [{name: data, hostPath: {path: /srv/redis}}]
