{{- /* All of this exists only during `helm test`. An upgrade with --reuse-values may have no such key. */}}
{{- with .Values.drill }}{{ if .storageClass }}
{{- $hook := `annotations: {helm.sh/hook: test, helm.sh/hook-weight: "-1", helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded"}` }}
{{- $subject := printf "- {kind: ServiceAccount, namespace: %q, name: csi-fence-drill}" $.Release.Namespace }}
{{- $etcdSecret := include "csi-fence.etcdSecret" $ }}
apiVersion: v1
kind: ServiceAccount
{{ include "csi-fence.metadata" (list $ "csi-fence-drill") }}
  {{ $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "csi-fence.clusterMetadata" (list $ "csi-fence-drill") }}
  {{ $hook }}
rules:
  - {apiGroups: [""], resources: [nodes, pods, persistentvolumes], verbs: [get, list]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [get, list]}
  {{- if has "--detach" .args }}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "csi-fence.metadata" (list $ "csi-fence-drill") }}
  {{ $hook }}
rules:
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims], verbs: [get, list, create, delete, deletecollection]}
  - {apiGroups: [""], resources: [pods/log, events], verbs: [get, list]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, update]}
  - {apiGroups: [csi-fence.io], resources: [records], verbs: [administer]}
{{- range list "ClusterRole" "Role" }}
---
{{- $binding := include "csi-fence.binding" (list $ . "csi-fence-drill" $subject) | fromYaml }}
{{ merge $binding (dict "metadata" (fromYaml $hook)) | toYaml }}
{{- end }}
---
apiVersion: v1
kind: Pod
{{ include "csi-fence.clusterMetadata" (list $ "csi-fence-drill") }}
    csi-fence.io/drill: helm-test
  namespace: {{ quote $.Release.Namespace }}
  annotations: {helm.sh/hook: test, helm.sh/hook-delete-policy: before-hook-creation}
spec:
  restartPolicy: Never
  serviceAccountName: csi-fence-drill
  # Time to clean up.
  terminationGracePeriodSeconds: 120
  {{- include "csi-fence.pullSecrets" $ | nindent 2 }}
  nodeSelector: {kubernetes.io/os: linux}
  containers:
    - name: drill
      image: {{ include "csi-fence.image" $ | quote }}
      imagePullPolicy: {{ $.Values.image.pullPolicy }}
      args:
        - drill
        - {{ print "--storage-class=" .storageClass | quote }}
        {{- include "csi-fence.storeArgs" $ | nindent 8 }}
        {{- range .args }}
        - {{ quote . }}
        {{- end }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
      {{- include "csi-fence.restricted" $ | nindent 6 }}
      {{- with $etcdSecret }}
      volumeMounts:
        - {name: etcd, mountPath: /etc/csi-fence/etcd, readOnly: true}
  volumes:
    - {name: etcd, secret: {secretName: {{ quote . }}}}
      {{- end }}
{{- end }}{{ end }}
