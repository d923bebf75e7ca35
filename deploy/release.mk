IMAGE ?= csi-fence:dev
# ARCHES=amd64 on an amd64 machine reuses what `make build` compiled. Another architecture compiles everything again.
ARCHES ?= amd64 arm64

.PHONY: image release binaries

binaries:
	for arch in $(ARCHES); do \
	  GOOS=linux GOARCH=$$arch $(GO_BUILD) -o dist/linux-$$arch/csi-fence ./cmd/csi-fence; \
	done

image: binaries ## Build dist/csi-fence-image-ARCH.tar, named IMAGE, for each of ARCHES
	for arch in $(ARCHES); do \
	  go run ./deploy/internal/image -binary dist/linux-$$arch/csi-fence -arch $$arch -tag '$(IMAGE)' -output dist/csi-fence-image-$$arch.tar; \
	done

release: image ## Build the images, and archives of the binary, chart and docs, with checksums
	for arch in $(ARCHES); do \
	  ln -sf csi-fence dist/linux-$$arch/kubectl-fence; \
	  tar -czf dist/csi-fence-$(VERSION)-linux-$$arch.tar.gz $(wildcard README.md docs deploy/chart deploy/rke2 deploy/alerts) \
	    -C dist/linux-$$arch csi-fence kubectl-fence; \
	done
	cd dist && sha256sum $(foreach arch,$(ARCHES),csi-fence-image-$(arch).tar csi-fence-$(VERSION)-linux-$(arch).tar.gz) > SHA256SUMS
