FAULTS ?= 200
SEED ?= $(shell date +%s)

.PHONY: soak soak-chaos

soak: soak-sim soak-chaos ## Run the long simulation and the long chaos run (root; hours)

# Once in a few hundred faults Kubernetes itself takes minutes to attach a volume.
soak-chaos: cluster-tools ## Inject FAULTS random faults under PostgreSQL and MariaDB on real kubelets (root)
	cd e2e && go test -tags e2e -count 1 -timeout 3h -run '^TestChaos$$' -v -chaos.faults $(FAULTS) -chaos.seed $(SEED) -patience 8m
