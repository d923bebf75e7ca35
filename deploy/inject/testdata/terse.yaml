# Flags in command and in two words, no --csi-address, flow style, another kubelet root, a socket outside it, no last newline.
kind: StatefulSet
apiVersion: apps/v1
metadata: {name: pool, namespace: storage}
spec:
  serviceName: pool
  selector: {matchLabels: {app: pool}}
  template:
    metadata: {labels: {app: pool}}
    spec:
      serviceAccount: pool
      tolerations: [{operator: Exists}]
      volumes:
      - {name: socket, hostPath: {path: /run/pool}}
      - {name: pods, hostPath: {path: /var/lib/k0s/kubelet/pods}}
      containers:
      - name: registrar
        image: registrar:2
        command: [/registrar, -kubelet-registration-path, /run/pool/node.sock, ]
        volumeMounts: [{name: socket, mountPath: /run/csi}]
      - name: driver
        image: pool:1
        args:
        - a value
          on two lines