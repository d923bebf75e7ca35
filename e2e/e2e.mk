CLUSTER_TOOLS := etcd etcdctl etcdutl kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl helm \
	containerd runc cni-plugins iptables ip busybox mkfs.ext4 mkfs.xfs mkfs.btrfs postgresql mariadb prometheus promtool
CLUSTER_TEST := go test -tags e2e -count 1 -timeout 40m

.PHONY: e2e demo-cluster cluster-tools

cluster-tools:
	@.ci/install $(CLUSTER_TOOLS)

e2e: cluster-tools ## Run the tests that need root, on real kubelets (RUN=regexp picks some)
	$(CLUSTER_TEST) -run '$(RUN)' ./fencing/internal/host/... ./cmd/internal/localdriver/...
	cd e2e && $(CLUSTER_TEST) -run '$(RUN)' -v

demo-cluster: cluster-tools ## Delete a busy PostgreSQL pod, unfenced and then fenced, and count the rows (root)
	cd e2e && $(CLUSTER_TEST) -run '^TestDeletingAPostgreSQLPod$$' -v
