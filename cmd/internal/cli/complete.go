package cli

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/metadata"
)

// completionTimeout keeps a cluster that is away from freezing the shell.
const completionTimeout = 3 * time.Second

func completeFlag(cmd *cobra.Command, flag string, complete cobra.CompletionFunc) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag, complete))
}

func (o *operatorOptions) completeContexts(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	config, err := o.clientConfig().RawConfig()
	if err != nil {
		return nil, cobra.ShellCompDirectiveError
	}
	return slices.Sorted(maps.Keys(config.Contexts)), cobra.ShellCompDirectiveNoFileComp
}

// completeNames offers the objects of a resource in the core group.
func (o *operatorOptions) completeNames(resource string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		names, err := o.namesOf(ctx, resource)
		if err != nil {
			return nil, cobra.ShellCompDirectiveError
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

func (o *operatorOptions) namesOf(ctx context.Context, resource string) (names []string, err error) {
	loader := o.clientConfig()
	config, err := loader.ClientConfig()
	if err != nil {
		return nil, err
	}
	var namespace string
	if resource != "nodes" && resource != "namespaces" {
		if namespace, _, err = loader.Namespace(); err != nil {
			return nil, err
		}
	}
	client, err := metadata.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	objects, err := client.Resource(corev1.SchemeGroupVersion.WithResource(resource)).Namespace(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for _, object := range objects.Items {
		names = append(names, object.Name)
	}
	return names, nil
}
