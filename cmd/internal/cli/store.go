package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	"k8s.io/client-go/rest"

	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/etcd"
	"github.com/csi-fence/csi-fence/lease/kube"
)

type storeKind string

const (
	kubeStore storeKind = "kube"
	etcdStore storeKind = "etcd"
)

// addStoreFlags adds the flags that mean the same to inject, whose other credentials are keys of a Secret and not files.
func addStoreFlags(flags *pflag.FlagSet, kind *storeKind, namespace *string, endpoints *[]string, username *string) {
	flags.Var(newChoice(kind, kubeStore, oneOf(kubeStore, etcdStore)), "store", "where records are kept: kube or etcd")
	flags.StringVar(namespace, "lease-namespace", "csi-fence-system", "namespace of csi-fence's Leases")
	flags.StringSliceVar(endpoints, "etcd-endpoints", nil, "URLs of the etcd store")
	flags.StringVar(username, "etcd-username", "", "user name for etcd")
}

// storeOptions are the flags of every command that reads records.
type storeOptions struct {
	kind         storeKind
	namespace    string
	etcd         etcd.Config
	certificates transport.TLSInfo
	passwordFile string
}

func (o *storeOptions) addFlags(flags *pflag.FlagSet) {
	addStoreFlags(flags, &o.kind, &o.namespace, &o.etcd.Endpoints, &o.etcd.Username)
	flags.StringVar(&o.etcd.Prefix, "etcd-prefix", "/csi-fence", "key prefix in the etcd store")
	flags.StringVar(&o.certificates.TrustedCAFile, "etcd-cacert", "", "CA bundle that signed etcd's certificate")
	flags.StringVar(&o.certificates.CertFile, "etcd-cert", "", "client certificate for etcd")
	flags.StringVar(&o.certificates.KeyFile, "etcd-key", "", "key of the client certificate")
	flags.StringVar(&o.passwordFile, "etcd-password-file", "", "file with the password for etcd")
}

// open returns the store without contacting it. Only the kube store asks for restConfig.
func (o *storeOptions) open(restConfig func() (*rest.Config, error)) (lease.Store, error) {
	if o.kind == etcdStore {
		return o.openEtcd()
	}
	if len(o.etcd.Endpoints) > 0 {
		return nil, errors.New("--etcd-endpoints needs --store etcd")
	}
	config, err := restConfig()
	if err != nil {
		return nil, err
	}
	return kube.New(config, o.namespace)
}

func (o *storeOptions) openEtcd() (lease.Store, error) {
	config := o.etcd
	if len(config.Endpoints) == 0 {
		return nil, errors.New("--store etcd needs --etcd-endpoints")
	}
	if (config.Username == "") != (o.passwordFile == "") {
		return nil, errors.New("--etcd-username and --etcd-password-file go together")
	}
	if o.passwordFile != "" {
		password, err := os.ReadFile(o.passwordFile)
		if err != nil {
			return nil, fmt.Errorf("--etcd-password-file: %w", err)
		}
		config.Password = strings.TrimRight(string(password), "\r\n")
	}
	var err error
	if config.TLS, err = o.etcdTLS(); err != nil {
		return nil, fmt.Errorf("etcd certificates: %w", err)
	}
	return etcd.New(config)
}

func (o *storeOptions) etcdTLS() (*tls.Config, error) {
	https := slices.ContainsFunc(o.etcd.Endpoints, func(url string) bool { return strings.HasPrefix(url, "https://") })
	if !https && o.certificates.Empty() && o.certificates.TrustedCAFile == "" {
		return nil, nil
	}
	return o.certificates.ClientConfig()
}

// impatientStore gives up on a request that takes too long. A store on its own waits for as long as it is let.
type impatientStore struct {
	lease.Store
	timeout time.Duration
}

func (s impatientStore) Get(ctx context.Context, name lease.Name) (lease.Record, error) {
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	return s.Store.Get(ctx, name)
}

func (s impatientStore) List(ctx context.Context, filter lease.Filter) ([]lease.Record, error) {
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	return s.Store.List(ctx, filter)
}

func (s impatientStore) Swap(ctx context.Context, next lease.Record) (lease.Revision, error) {
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	return s.Store.Swap(ctx, next)
}

func (s impatientStore) Delete(ctx context.Context, name lease.Name, revision lease.Revision) error {
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	return s.Store.Delete(ctx, name, revision)
}

// Uncompacted lets doctor ask an etcd store.
func (s impatientStore) Uncompacted(ctx context.Context) (bool, error) {
	store, isEtcd := s.Store.(*etcd.Store)
	if !isEtcd {
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	return store.Uncompacted(ctx)
}
