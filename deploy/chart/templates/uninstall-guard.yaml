{{- if .Values.uninstallGuard }}
# Without the chart, a sidecar loses its rights, and no new pod could mount a volume.
apiVersion: batch/v1
kind: Job
{{ include "csi-fence.metadata" (list . "csi-fence-no-pod-may-be-wrapped") }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 120
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- include "csi-fence.labels" . | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: csi-fence-controller
      {{- include "csi-fence.pullSecrets" . | nindent 6 }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.controller.nodeSelector | toJson }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      containers:
        - name: guard
          image: {{ include "csi-fence.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [uninstall-guard]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "csi-fence.restricted" . | nindent 10 }}
{{- end }}
