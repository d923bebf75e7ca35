# A bundle as a chart renders it: the path in a variable, a probe that repeats it, and keys with nothing under them.
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: disk-node, namespace: storage}
---
# Source: disk/templates/unused.yaml
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: disk-node
  namespace: storage
spec:
  selector:
    matchLabels:
      app: disk-node
  updateStrategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 100%
  template:
    metadata:
      annotations:
      labels:
        app: disk-node   # größe
    spec:
      serviceAccountName: disk-node
      automountServiceAccountToken: false
      hostNetwork: true
      tolerations: []
      imagePullSecrets: null
      containers:
        - name: announcer
          image: registrar:2
          args:
            - "--csi-address=$(ADDRESS)"  # the driver's
            - '--kubelet-registration-path=$(SOCKET)'
          env:
            - {name: ADDRESS, value: /csi/csi.sock}
            - {name: ROOT, value: /var/lib/kubelet}
            - {name: SOCKET, value: $(ROOT)/plugins/disk/csi.sock}
          livenessProbe:
            exec:
              command:
                - /registrar
                - --kubelet-registration-path=$(SOCKET)
                - --mode=kubelet-registration-probe
          volumeMounts:
            - name: socket
              mountPath: /csi
            - name: registry
              mountPath: /registration

        # The driver.
        - name: driver
          image: disk:1
          ports:
            - containerPort: 9808
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - |
                    rm -rf /csi/*
                    # not a YAML comment

      # - name: debugger
      volumes:
        - name: socket
          hostPath:
            path: /var/lib/kubelet/plugins/disk/
        - name: registry
          hostPath:
            path: /var/lib/kubelet/plugins_registry/
