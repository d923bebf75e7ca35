{{- if .Values.drivers }}
{{- if ne (empty .Values.etcd.username) (empty .Values.etcd.password) }}{{ fail "etcd.username and etcd.password go together" }}{{ end }}
{{- if ne (empty .Values.etcd.cert) (empty .Values.etcd.key) }}{{ fail "etcd.cert and etcd.key go together" }}{{ end }}
apiVersion: v1
kind: ConfigMap
{{ include "csi-fence.metadata" (list . "csi-fence-webhook") }}
data:
  config.json: | {{- include "csi-fence.webhookConfig" . | nindent 4 }}
---
# The controller fills in the certificate here and the caBundle below, so every render is the same.
apiVersion: v1
kind: Secret
{{ include "csi-fence.metadata" (list . "csi-fence-webhook") }}
---
apiVersion: v1
kind: Service
{{ include "csi-fence.metadata" (list . "csi-fence-webhook") }}
spec:
  selector: {app.kubernetes.io/name: csi-fence, app.kubernetes.io/component: controller}
  ports:
    - {name: webhook, port: 443, targetPort: 9443}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "csi-fence.clusterMetadata" (list . "csi-fence-webhook") }}
webhooks:
  {{- range $i, $driver := .Values.drivers }}
  - name: driver-{{ $i }}.csi-fence.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # A driver pod that started bare would mount anything. No other pod waits for the webhook, its own included.
    failurePolicy: Fail
    timeoutSeconds: 5
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .namespace }}}
    objectSelector:
      matchLabels: {{ toJson .selector }}
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [csi-fence]}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    clientConfig:
      service:
        namespace: {{ quote $.Release.Namespace }}
        name: csi-fence-webhook
        path: /inject/{{ include "csi-fence.driverKey" (list $ $driver) }}
  {{- end }}
{{- end }}
