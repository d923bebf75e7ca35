# csi-driver-nfs. ReadWriteOnce claims are fenced; a ReadWriteMany claim opts in with the annotation csi-fence.io/scope.
drivers:
  - namespace: kube-system
    selector: {app: csi-nfs-node}
    serviceAccount: csi-nfs-node-sa
