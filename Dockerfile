# `make image` builds the same image without a container daemon.
ARG GO_IMAGE=golang:1.26

FROM --platform=$BUILDPLATFORM $GO_IMAGE AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION=devel
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -tags grpcnotrace -o /csi-fence \
    -ldflags "-s -w -X github.com/csi-fence/csi-fence/cmd/internal/cli.version=$VERSION" ./cmd/csi-fence

FROM scratch
COPY --from=build /csi-fence /csi-fence
USER 65532:65532
ENTRYPOINT ["/csi-fence"]
