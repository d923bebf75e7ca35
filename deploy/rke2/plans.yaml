# Plans for system-upgrade-controller: no node is upgraded until csi-fence says that it is safe. See docs/upgrades.md.
# Set both versions, and both csi-fence images. Keep their tag: an image without one gets the Plan's version.
apiVersion: upgrade.cattle.io/v1
kind: Plan
metadata:
  name: server-plan
  namespace: system-upgrade
spec:
  version: v1.34.3+rke2r1
  concurrency: 1
  serviceAccountName: system-upgrade
  jobActiveDeadlineSecs: 3600
  nodeSelector:
    matchExpressions:
      - {key: node-role.kubernetes.io/control-plane, operator: In, values: ["true"]}
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: node-role.kubernetes.io/etcd, operator: Exists}
  # A Plan has no hook after the upgrade, so each node renews the window and the last one lets it run out.
  prepare:
    image: REGISTRY/csi-fence:TAG
    args: [maintenance, start, --check, --for=1h, --timeout=10m]
  # Containers and mounts outlive a restart of RKE2, so a server needs no drain, and a single one has nowhere to drain to.
  cordon: true
  upgrade:
    image: rancher/rke2-upgrade
---
apiVersion: upgrade.cattle.io/v1
kind: Plan
metadata:
  name: agent-plan
  namespace: system-upgrade
spec:
  version: v1.34.3+rke2r1
  concurrency: 1
  serviceAccountName: system-upgrade
  jobActiveDeadlineSecs: 3600
  nodeSelector:
    matchExpressions:
      - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
  prepare:
    image: REGISTRY/csi-fence:TAG
    args: [maintenance, start, --check, --for=1h, --timeout=10m]
  drain:
    force: true
  # A Plan has one prepare step, so the usual wait for the servers comes here.
  upgrade:
    image: rancher/rke2-upgrade
    command: [sh, -c, /bin/upgrade.sh prepare server-plan && exec /bin/upgrade.sh upgrade]
