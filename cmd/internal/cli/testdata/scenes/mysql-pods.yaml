apiVersion: apps/v1
kind: ReplicaSet
metadata:
  name: mysql-1
  namespace: db
  ownerReferences: [{apiVersion: apps/v1, kind: Deployment, name: mysql, uid: mysql, controller: true}]
spec:
  selector: {matchLabels: {app: mysql}}
  template:
    metadata: {labels: {app: mysql}}
    spec:
      containers: [{name: mysql, image: "mysql:8.4"}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: mysql}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: mysql-1-a
  namespace: db
  ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: mysql-1, uid: mysql-1, controller: true}]
spec:
  nodeName: n1
  containers: [{name: mysql, image: "mysql:8.4"}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: mysql}}]
