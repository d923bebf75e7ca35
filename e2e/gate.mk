.PHONY: demo bench

demo: build ## Show two writers losing rows, and the fence stopping it (only Go, no root)
	go run ./e2e/demo bin/csi-fence

ROOT := $(filter 0,$(shell id -u))
BENCH ?= .

# The packages run one after another, so that none disturbs the next one's figures.
bench: ## Measure each figure beside its baseline, and fail on a missed target (BENCH=regexp picks some)
	@.ci/install etcd kube-apiserver kubectl
	status=0; \
	go test $(if $(ROOT),-tags e2e) -p 1 -timeout 60m -run '^$$' -bench '$(BENCH)' -benchtime 1x ./e2e/bench ./cmd/internal/cli || status=1; \
	$(if $(ROOT),$(if $(filter .,$(BENCH)),$(MAKE) bench-cluster || status=1;),echo "Not root: left out bench-cluster, and idle writes under a promise.";) \
	exit $$status
