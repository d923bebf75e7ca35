# Longhorn's manager makes this DaemonSet and undoes edits to it, so its pods are wrapped as they are created.
drivers:
  - namespace: longhorn-system
    selector: {app: longhorn-csi-plugin}
    serviceAccount: longhorn-service-account
