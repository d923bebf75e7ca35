apiVersion: v2
name: csi-fence
description: Keeps a second writer off a volume, under any CSI driver
type: application
version: 0.1.0
# The admission policy reads the node's name from a pod's token.
kubeVersion: ">=1.30.0-0"
