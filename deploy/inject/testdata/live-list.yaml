apiVersion: v1
items:
- apiVersion: apps/v1
  kind: DaemonSet
  metadata:
    name: two-drivers
    namespace: storage
  spec:
    selector:
      matchLabels:
        app: two-drivers
    template:
      metadata:
        creationTimestamp: null
        labels:
          app: two-drivers
      spec:
        containers:
        - args:
          - --csi-address=/csi/disk/csi.sock
          - --kubelet-registration-path=/var/lib/kubelet/plugins/disk/csi.sock
          image: registrar:2
          name: disk-registrar
          volumeMounts:
          - mountPath: /csi
            name: plugins
        - args:
          - --csi-address=/csi/share/csi.sock
          - --kubelet-registration-path=/var/lib/kubelet/plugins/share/csi.sock
          image: all-in-one:1
          name: share-driver
          securityContext:
            privileged: true
          volumeMounts:
          - mountPath: /csi
            mountPropagation: Bidirectional
            name: plugins
        serviceAccountName: two-drivers
        volumes:
        - hostPath:
            path: /var/lib/kubelet/plugins
            type: ""
          name: plugins
  status:
    currentNumberScheduled: 3
    desiredNumberScheduled: 3
    numberMisscheduled: 0
    numberReady: 3
kind: List
metadata:
  resourceVersion: ""
