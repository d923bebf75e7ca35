{{- /* An upgrade with --reuse-values may have no such key. */}}
{{- with .Values.monitoring }}
{{- $metadata := include "csi-fence.clusterMetadata" (list $ "csi-fence") | fromYaml }}
{{- $metadata = mergeOverwrite $metadata.metadata (dict "namespace" $.Release.Namespace "labels" (.labels | default dict)) }}
{{- if .podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ merge (dict "name" "csi-fence-controller") $metadata | toJson }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: csi-fence, app.kubernetes.io/component: controller}
  podMetricsEndpoints:
    - port: fence-http
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ merge (dict "name" "csi-fence-proxy") $metadata | toJson }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {csi-fence.io/wrapped: "true"}
  podMetricsEndpoints:
    # A pod with two drivers has two proxies.
    - port: fence-http
    - port: fence-2-http
{{- end }}
{{- if .prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec: {{- $.Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ merge (dict "name" "csi-fence-dashboard" "labels" (dict "grafana_dashboard" "1")) $metadata | toJson }}
data:
  csi-fence.json: | {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
