kind: KubeletConfiguration
apiVersion: kubelet.config.k8s.io/v1beta1
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: systemd
staticPodPath: /etc/pods
enableServer: false
authentication:
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
crashLoopBackOff: {maxContainerRestartPeriod: 3s}
featureGates: {KubeletCrashLoopBackOffMax: true}
