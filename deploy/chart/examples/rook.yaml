# Ceph RBD, as Rook's own operator deploys it. With the ceph-csi operator the names differ: read them from
#   kubectl -n rook-ceph get daemonsets -o custom-columns=LABELS:.spec.selector.matchLabels,ACCOUNT:.spec.template.spec.serviceAccountName
drivers:
  - namespace: rook-ceph
    selector: {app: csi-rbdplugin}
    serviceAccount: rook-csi-rbd-plugin-sa
