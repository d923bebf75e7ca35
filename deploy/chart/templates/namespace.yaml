{{- if .Values.manageNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote .Release.Namespace }}
  labels:
    pod-security.kubernetes.io/enforce: {{ .Values.localDriver.enabled | ternary "privileged" "restricted" }}
  annotations:
    # Deleting it would delete the records.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
{{- end }}
