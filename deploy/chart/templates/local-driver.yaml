{{- if and (not .Values.localDriver.enabled) .Values.uninstallGuard (lookup "apps/v1" "DaemonSet" .Release.Namespace "csi-fence-local-driver") }}
{{- range (lookup "v1" "PersistentVolume" "" "").items }}
{{- if eq (dig "spec" "csi" "driver" "" .) "local.csi-fence.io" }}
{{- fail (print "PV " .metadata.name " still uses the local driver, and without it no pod could mount or unmount that volume. Keep localDriver.enabled, or first take each such PV off the driver: see \"The way back\" in docs/local-driver.md.") }}
{{- end }}
{{- end }}
{{- end }}
{{- if .Values.localDriver.enabled }}
{{- $root := required "set localDriver.root: the directory that the volumes lie under" .Values.localDriver.root | clean }}
{{- $kubelet := clean .Values.localDriver.kubeletDir }}
{{- $home := print $kubelet "/csi-fence/local.csi-fence.io" }}
{{- $proxy := .Values.proxy }}
{{- $etcdSecret := include "csi-fence.etcdSecret" . }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
{{ include "csi-fence.clusterMetadata" (list . "local.csi-fence.io") }}
spec:
  attachRequired: false
  podInfoOnMount: true
  # Not Ephemeral: an inline volume would let any pod name any directory.
  volumeLifecycleModes: [Persistent]
---
apiVersion: v1
kind: ServiceAccount
{{ include "csi-fence.metadata" (list . "csi-fence-local-driver") }}
---
# The sidecar is written out, since on a first install these pods are created before the webhook is.
apiVersion: apps/v1
kind: DaemonSet
{{ include "csi-fence.metadata" (list . "csi-fence-local-driver") }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: csi-fence, app.kubernetes.io/component: local-driver}
  template:
    metadata:
      labels:
        {{- include "csi-fence.labels" . | nindent 8 }}
        app.kubernetes.io/component: local-driver
        csi-fence.io/wrapped: "true"
    spec:
      serviceAccountName: csi-fence-local-driver
      priorityClassName: {{ quote .Values.localDriver.priorityClassName }}
      {{- include "csi-fence.pullSecrets" . | nindent 6 }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.localDriver.nodeSelector | toJson }}
      tolerations:
        - operator: Exists
      containers:
        - name: csi-fence
          image: {{ include "csi-fence.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - proxy
            - --node-name=$(NODE_NAME)
            - --endpoint=unix:///socket/csi.sock
            - --csi-address=unix:///csi/csi.sock
            - --state-dir=/state
            - --seal-dir=/run/csi-fence
            - {{ print "--kubelet-dir=" $kubelet | quote }}
            - --cgroup-root=/host/cgroup
            - --host-proc=/host/proc
            - --mode={{ $proxy.mode }}
            {{- include "csi-fence.storeArgs" . | nindent 12 }}
            {{- with $proxy.metricsPort }}
            - --http-endpoint=:{{ . }}
            {{- end }}
            {{- range $proxy.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
          {{- with $proxy.metricsPort }}
          ports:
            - {name: fence-http, containerPort: {{ . }}}
          {{- end }}
          resources: {{ toJson $proxy.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: socket, mountPath: /socket}
            - {name: driver-socket, mountPath: /csi}
            - {name: state, mountPath: /state}
            - {name: seals, mountPath: /run/csi-fence}
            - {name: kubelet, mountPath: {{ quote $kubelet }}, mountPropagation: HostToContainer}
            - {name: cgroup, mountPath: /host/cgroup}
            - {name: proc, mountPath: /host/proc, readOnly: true}
            {{- if $etcdSecret }}
            - {name: etcd, mountPath: /etc/csi-fence/etcd, readOnly: true}
            {{- end }}
        - name: driver
          image: {{ include "csi-fence.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - local-driver
            - --node-name=$(NODE_NAME)
            - --endpoint=unix:///csi/csi.sock
            - {{ print "--root=" $root | quote }}
            - {{ print "--kubelet-registration-path=" $home "/socket/csi.sock" | quote }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources: {{ toJson .Values.localDriver.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: driver-socket, mountPath: /csi}
            - {name: registration, mountPath: /registration}
            - {name: root, mountPath: {{ quote $root }}, mountPropagation: HostToContainer}
            - {name: pods, mountPath: {{ print $kubelet "/pods" | quote }}, mountPropagation: Bidirectional}
      volumes:
        - {name: driver-socket, emptyDir: {}}
        - {name: socket, hostPath: {path: {{ print $home "/socket" | quote }}, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: {{ print $home "/state" | quote }}, type: DirectoryOrCreate}}
        - {name: seals, hostPath: {path: /run/csi-fence, type: DirectoryOrCreate}}
        - {name: kubelet, hostPath: {path: {{ quote $kubelet }}, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: proc, hostPath: {path: /proc, type: Directory}}
        - {name: registration, hostPath: {path: {{ print $kubelet "/plugins_registry" | quote }}, type: Directory}}
        - {name: pods, hostPath: {path: {{ print $kubelet "/pods" | quote }}, type: Directory}}
        - {name: root, hostPath: {path: {{ quote $root }}, type: DirectoryOrCreate}}
        {{- with $etcdSecret }}
        - {name: etcd, secret: {secretName: {{ quote . }}}}
        {{- end }}
{{- end }}
