# A manifest, not a values file. Put it in /var/lib/rancher/rke2/server/manifests on a server, and the image tarball in
# /var/lib/rancher/rke2/agent/images on every node. CHART is the output of
#   helm package deploy/chart && base64 -w0 csi-fence-0.1.0.tgz
apiVersion: v1
kind: Namespace
metadata:
  name: csi-fence-system
  labels:
    # privileged, if localDriver is enabled.
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: helm.cattle.io/v1
kind: HelmChart
metadata:
  name: csi-fence
  namespace: kube-system
spec:
  targetNamespace: csi-fence-system
  chartContent: CHART
  # The default answers a failed upgrade by uninstalling.
  failurePolicy: abort
  valuesContent: |
    image: {repository: csi-fence, tag: dev}
    drivers:
      - namespace: longhorn-system
        selector: {app: longhorn-csi-plugin}
        serviceAccount: longhorn-service-account
