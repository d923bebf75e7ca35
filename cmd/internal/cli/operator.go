package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/csi-fence/csi-fence/fencing/admin"
)

// wallClock is where ages and timestamps come from. Tests stop it.
var wallClock = time.Now

// operatorOptions are the flags of the commands that people run, as kubectl spells them.
type operatorOptions struct {
	store         storeOptions
	kubeconfig    string
	overrides     clientcmd.ConfigOverrides
	allNamespaces bool
	timeout       time.Duration
	reason        reasonFlag
	// watches lifts the timeout from Kubernetes' requests, since it would cut each watch short.
	watches bool
}

func (o *operatorOptions) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	o.store.addFlags(flags)
	flags.StringVar(&o.kubeconfig, "kubeconfig", "", "path to the kubeconfig file")
	flags.StringVar(&o.overrides.CurrentContext, "context", "", "kubeconfig context to use")
	flags.StringVar(&o.overrides.AuthInfo.Impersonate, "as", "", "user to impersonate")
	flags.DurationVar(&o.timeout, "request-timeout", 20*time.Second, "how long to wait for one request; 0 waits for ever")
	completeFlag(cmd, "context", o.completeContexts)
	completeFlag(cmd, "store", cobra.FixedCompletions([]string{string(kubeStore), string(etcdStore)}, cobra.ShellCompDirectiveNoFileComp))
}

func (o *operatorOptions) addNamespaceFlag(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&o.overrides.Context.Namespace, "namespace", "n", "", "namespace; by default that of the context")
	completeFlag(cmd, "namespace", o.completeNames("namespaces"))
}

func (o *operatorOptions) addAllNamespacesFlag(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&o.allNamespaces, "all-namespaces", "A", false, "look in every namespace")
}

func addTimeoutFlag(cmd *cobra.Command, limit *time.Duration, what string) {
	cmd.Flags().DurationVar(limit, "timeout", 2*time.Minute, "how long to wait for "+what+"; 0 waits for ever")
}

func (o *operatorOptions) clientConfig() clientcmd.ClientConfig {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = o.kubeconfig
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &o.overrides)
}

// operator is one command's way to the cluster.
type operator struct {
	*admin.Client
	// namespace is empty for all of them.
	namespace string
}

func (o *operatorOptions) connect(cmd *cobra.Command) (*operator, error) {
	op := &operator{namespace: o.overrides.Context.Namespace, Client: &admin.Client{
		Now: wallClock, Progress: progressTo(cmd.ErrOrStderr()), Namespace: o.store.namespace, By: os.Getenv("USER"), Reason: string(o.reason),
	}}
	loader := o.clientConfig()
	config, err := loader.ClientConfig()
	switch {
	case clientcmd.IsEmptyConfig(err) && o.store.kind == etcdStore:
	case clientcmd.IsEmptyConfig(err):
		return nil, errors.New("there is no kubeconfig: pass --kubeconfig, or set KUBECONFIG")
	case err != nil:
		return nil, err
	default:
		if op.namespace, _, err = loader.Namespace(); err != nil {
			return nil, err
		}
		if op.Kube, err = o.kubeClient(config); err != nil {
			return nil, err
		}
	}
	if o.store.kind == kubeStore && cmd.Name() != restoreNamespaceCommand {
		warnIfTerminating(cmd, op.Kube, o.store.namespace)
	}
	if o.allNamespaces {
		op.namespace = ""
	}
	store, err := o.store.open(func() (*rest.Config, error) { return config, nil })
	if err != nil {
		return nil, err
	}
	if closer, ok := store.(io.Closer); ok {
		context.AfterFunc(cmd.Context(), func() { _ = closer.Close() })
	}
	if op.Store = store; o.timeout > 0 {
		op.Store = impatientStore{Store: store, timeout: o.timeout}
	}
	return op, nil
}

func (o *operatorOptions) kubeClient(config *rest.Config) (kubernetes.Interface, error) {
	config = rest.CopyConfig(config)
	config.ContentType, config.QPS, config.WarningHandler = runtime.ContentTypeProtobuf, -1, rest.NoWarnings{}
	if !o.watches {
		config.Timeout = o.timeout
	}
	return kubernetes.NewForConfig(config)
}

// progressTo prints each message that differs from the one before.
func progressTo(w io.Writer) func(string) {
	var mu sync.Mutex
	var last string
	return func(message string) {
		mu.Lock()
		defer mu.Unlock()
		if message != last {
			fmt.Fprintln(w, printable(message))
		}
		last = message
	}
}
