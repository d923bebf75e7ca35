SIMULATE := go test -count 1 -timeout 12h ./fencing/agent
SIMULATED := TestSimulated
AT_RANDOM := TestSimulatedFaultsBreakNoGuarantee
SCHEDULES ?= 1000000
FIRST_SEED ?= 1

.PHONY: test-sim soak-sim test-mutants test-vm test-vm-kernel test-vm-cluster

# The race detector makes a schedule about ten times slower, so it sees only a few hundred random ones.
test-sim: ## Simulate the scripted faults and 10,000 random schedules (part of make test)
	$(SIMULATE) -run '^$(SIMULATED)' -sim.schedules 10000
	CGO_ENABLED=1 $(SIMULATE) -race -run '^$(AT_RANDOM)'

soak-sim: ## Simulate a million schedules (SCHEDULES=N, FIRST_SEED=N)
	$(SIMULATE) -run '^$(AT_RANDOM)' -v -sim.schedules $(SCHEDULES) -sim.first $(FIRST_SEED)

test-mutants: ## Weaken each safety rule in turn, and show that the simulation notices (MUTANTS=names picks some)
	go run ./fencing/internal/sim/mutants $(MUTANTS)

test-vm: test-vm-kernel test-vm-cluster ## Run both kinds of test in QEMU (root)

test-vm-kernel: ## Run the seal and watchdog tests on Debian's kernel in QEMU, with cgroup v2 alone, and under systemd and kubelet
	@.ci/install busybox mkfs.ext4 mkfs.xfs mkfs.btrfs qemu-system-x86_64 kmod cpio systemctl dbus-daemon containerd runc kubelet
	e2e/vm/run

test-vm-cluster: cluster-tools ## Run a cluster of two QEMU nodes, on iSCSI and NFS (root; RUN=regexp picks some)
	@.ci/install qemu-system-x86_64 kmod cpio systemctl mmdebstrap tgtd ganesha.nfsd
	e2e/vm/build-node
	cd e2e && go test -tags e2e,vm -count 1 -timeout 3h -v -run '^TestGuests.*$(RUN)'
