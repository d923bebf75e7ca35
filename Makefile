.DEFAULT_GOAL := help
SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
LDFLAGS := -s -w -X github.com/csi-fence/csi-fence/cmd/internal/cli.version=$(VERSION)
# gRPC's tracing imports html/template, which keeps the linker from dropping unused methods: 26 MB of a sidecar's memory.
GO_BUILD := go build -tags grpcnotrace -ldflags '$(LDFLAGS)'
TOOLS := $(CURDIR)/.tools

export CGO_ENABLED := 0
# lint runs go vet, so go test need not analyse every dependency again.
export GOFLAGS := $(shell go env GOFLAGS) -vet=off
export PATH := $(TOOLS)/bin:$(PATH)

.PHONY: help build test lint clean

help: ## List the targets
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-14s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

build: ## Build the static binary bin/csi-fence
	$(GO_BUILD) -o bin/csi-fence ./cmd/csi-fence

test: test-sim ## Run every test that needs no root
	@.ci/install etcd kube-apiserver kubectl helm promtool
	CGO_ENABLED=1 go test -race -timeout 15m -skip '^$(SIMULATED)' ./...

# A cache that another clone shares gives that clone's paths, and misses the nolint comments of one that is gone.
lint: export GOLANGCI_LINT_CACHE := $(TOOLS)/lint-cache
lint: ## Run golangci-lint, go vet among its checks, on all code
	@.ci/install golangci-lint
	golangci-lint run

clean: ## Remove what was built and installed
	rm -rf bin dist .artifacts $(TOOLS)

-include deploy/*.mk e2e/*.mk
