apiVersion: apps/v1
kind: Deployment
metadata: {name: pg}
spec:
  strategy: {type: Recreate}
  template:
    metadata: {labels: {app: pg}}
    spec:
      containers: [{name: main, image: "postgres:17", volumeMounts: [{name: data, mountPath: /data}]}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: pg}}]
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: backup}
spec:
  jobTemplate:
    spec:
      template:
        spec:
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: pg}}}]
          containers: [{name: main, image: "app", volumeMounts: [{name: data, mountPath: /data}]}]
          volumes: [{name: data, persistentVolumeClaim: {claimName: pg, readOnly: true}}]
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
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: uploads}
spec: {accessModes: [ReadWriteMany], storageClassName: fast}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 5
  template:
    spec:
      containers: [{name: main, image: "postgres-exporter", volumeMounts: [{name: data, mountPath: /data}]}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: uploads}}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: workspace, annotations: {csi-fence.io/scope: Node}}
spec: {accessModes: [ReadWriteOnce], storageClassName: fast}
---
apiVersion: batch/v1
kind: Job
metadata: {name: build}
spec:
  parallelism: 4
  template:
    spec:
      containers: [{name: main, image: "app", volumeMounts: [{name: data, mountPath: /data}]}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: workspace}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: parked}
spec:
  replicas: 0
  template:
    spec:
      containers: [{name: main, image: "app", volumeMounts: [{name: data, mountPath: /data}]}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: pg}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: no-surge}
spec:
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  template:
    spec:
      containers: [{name: main, image: "app", volumeMounts: [{name: data, mountPath: /data}]}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: cache}}]
---
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {name: other}
spec: {template: of another shape}
