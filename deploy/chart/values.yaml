# Install once a cluster, in a namespace of its own: that is where the Leases go.

image:
  # Both are required. `make image` builds csi-fence:dev. Quote a tag that looks like a number, or use --set-string.
  repository: ""
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, which must exist in this namespace and in each driver's.
  pullSecrets: []

# Drivers whose node pods are wrapped as they are created. See examples/.
#   - namespace: kube-system
#     selector: {app: csi-nfs-node}    # the node pods' labels; must match no other pod
#     serviceAccount: csi-nfs-node-sa  # the node pods' account, which gets the proxy's rights
#     kubeletDir: /var/lib/kubelet     # only if the pods' volumes do not show where it is
# An entry may also override any key of `proxy`.
drivers: []

proxy:
  # enforce, or observe to refuse nothing and only report.
  mode: enforce
  # manual, detach or auto. The last two move volumes off an unreachable node.
  # detach needs a driver whose detach cuts the node off, and auto needs a watchdog.
  # A paused VM pauses its watchdog too, so auto can give two writers there: see docs/node-loss.md.
  failover: manual
  # The device on the node, such as /dev/watchdog.
  watchdog: ""
  selfFenceAfter: 15s
  watchdogTimeout: 10s
  # For both ports, 0 is off, and drivers on the host's network each need one of their own.
  # With witnesses, an outage of the API server stops no auto volume: see examples/witnesses.yaml.
  witnessPort: 0
  metricsPort: 0
  # Further flags, such as --log-level=debug.
  args: []
  # Set no limits: under auto, a proxy that is killed or starved can reset its node.
  resources:
    requests: {cpu: 10m, memory: 64Mi}

controller:
  # On a cluster of one node use 1, or the disruption budget blocks a drain.
  replicas: 2
  # Whether the out-of-service taint, or a deleted Node, is evidence that a silent node is dead.
  trustOutOfService: true
  trustNodeDeletion: false
  # How long a node must be silent before its volumes with failover detach are detached. Empty means 20s.
  detachAfter: ""
  args: []
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# kube keeps records as Leases. etcd keeps them in an etcd of your own.
store: kube
etcd:
  endpoints: []
  prefix: /csi-fence
  username: ""
  # A Secret, in this namespace and in each driver's, and the keys to use from it.
  secret: ""
  caCert: ""
  cert: ""
  key: ""
  password: ""

# A driver for directories that hostPath and local PVs use today.
localDriver:
  enabled: false
  # The directory on each node that all of its volumes lie under.
  root: ""
  kubeletDir: /var/lib/kubelet
  priorityClassName: system-node-critical
  nodeSelector: {}
  resources:
    requests: {cpu: 5m, memory: 32Mi}

# For the Prometheus Operator and Grafana. See docs/alerts.md.
monitoring:
  # Scrapes the controller, and the proxies that have a metricsPort.
  podMonitor: false
  prometheusRule: false
  # A ConfigMap with the label grafana_dashboard, which Grafana's sidecar loads.
  dashboard: false
  # Labels for all three, such as the one by which your Prometheus selects them.
  labels: {}

# `helm test` runs csi-fence drill on a scratch claim of this class.
drill:
  storageClass: ""
  # Further flags: --detach, or --yes to seal on a node that runs other work, which taints it for some seconds.
  args: []

# Render the Namespace, with the Pod Security level that its pods need. Uninstalling keeps it.
manageNamespace: false

# Confine each node to its own records, and refuse to delete this namespace while the chart is installed.
# Failover detach needs it too, to keep a volume from being attached to its old node again.
admissionPolicy: true

# Let only a driver's own pods reach their witness port. Like any NetworkPolicy, it closes the other ports of those pods,
# such as metrics, unless another policy opens them. It does nothing for pods on the host's network.
witnessNetworkPolicy: false

# Give Lease calls a share of the API server of their own.
flowSchema: true

# Refuse to uninstall while any pod is wrapped, and to turn the local driver off while a PV uses it.
uninstallGuard: true
