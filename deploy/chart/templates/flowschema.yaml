{{- if .Values.flowSchema }}
# Without it, heartbeats queue behind other workloads' calls or, from kube-system, crowd out the scheduler's own Lease.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
{{ include "csi-fence.clusterMetadata" (list . "csi-fence") }}
spec:
  matchingPrecedence: 90
  priorityLevelConfiguration: {name: csi-fence}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - {kind: Group, group: {name: "system:serviceaccounts"}}
      resourceRules:
        - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: ["*"], namespaces: [{{ quote .Release.Namespace }}]}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
{{ include "csi-fence.clusterMetadata" (list . "csi-fence") }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 20
    lendablePercent: 0
    limitResponse:
      type: Queue
      queuing: {queues: 32, handSize: 6, queueLengthLimit: 100}
{{- end }}
