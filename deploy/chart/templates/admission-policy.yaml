{{- if .Values.admissionPolicy }}
# RBAC can only let a proxy write every Lease in the namespace, and many drivers may write Leases anywhere.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "csi-fence.clusterMetadata" (list . "csi-fence-records") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], resources: [leases], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: is-a-record
      expression: >-
        [object, oldObject].exists(lease, lease != null &&
          (lease.metadata.name.matches('^(volume-|node-|cluster$|csi-fence-controller$)') ||
           has(lease.metadata.labels) && 'csi-fence.io/kind' in lease.metadata.labels))
    - name: not-by-an-administrator
      expression: >-
        !authorizer.group('csi-fence.io').resource('records').namespace(request.namespace).check('administer').allowed()
    # A held Lease outlives this too, by its finalizer.
    - name: not-the-namespace-being-deleted
      expression: >-
        request.operation != 'DELETE' || request.userInfo.username != 'system:serviceaccount:kube-system:namespace-controller'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: holder
      expression: "object == null ? '' : object.?spec.?holderIdentity.orValue('').split('/')[0]"
    - name: oldHolder
      expression: "oldObject == null ? '' : oldObject.?spec.?holderIdentity.orValue('').split('/')[0]"
    - name: kind
      expression: "object == null ? '' : object.metadata.?labels[?'csi-fence.io/kind'].orValue('')"
    - name: token
      expression: int(object.metadata.annotations['csi-fence.io/token'])
    - name: oldToken
      expression: "oldObject == null ? 0 : int(oldObject.metadata.annotations['csi-fence.io/token'])"
  validations:
    - expression: variables.node != '' && request.operation != 'DELETE'
      reason: Forbidden
      message: only a node's proxy writes csi-fence's records, and it deletes none; anyone else needs the Role csi-fence-operator
    - expression: object == null || variables.kind in ['volume', 'node'] && object.metadata.name.startsWith(variables.kind + '-')
      reason: Forbidden
      message: a node writes only volume and node records
    - expression: variables.oldHolder in ['', variables.node]
      reason: Forbidden
      messageExpression: "'this record is held by node ' + variables.oldHolder + ', not by ' + variables.node"
    - expression: variables.holder == variables.node || variables.holder == '' && variables.kind != 'node'
      reason: Forbidden
      message: a node writes only in its own name
    - expression: variables.kind != 'volume' || variables.token >= variables.oldToken
      reason: Forbidden
      message: a token never goes down
    - expression: variables.kind != 'volume' || variables.holder != '' || variables.oldHolder == '' || variables.token == variables.oldToken
      reason: Forbidden
      message: freeing a volume keeps its token
    - expression: >-
        variables.kind != 'volume' || variables.holder == '' ||
        has(object.metadata.finalizers) && 'csi-fence.io/held' in object.metadata.finalizers
      reason: Forbidden
      message: a held volume keeps the finalizer csi-fence.io/held
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "csi-fence.clusterMetadata" (list . "csi-fence-records") }}
spec:
  policyName: csi-fence-records
  validationActions: [Deny]
{{- end }}
