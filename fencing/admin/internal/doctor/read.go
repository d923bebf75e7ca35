package doctor

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-fence/csi-fence/deploy/inject"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/leader"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/status"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// The names of the chart's objects.
const (
	controllerName = "csi-fence-controller"
	webhookName    = "csi-fence-webhook"
)

// installation is all that the checks look at.
type installation struct {
	namespace  string
	facts      verdict.Facts
	controller leader.State
	// image is the controller's, or empty.
	image       string
	entries     []entry
	webhookGone bool
	workloads
	networkPolicies  []*networkingv1.NetworkPolicy
	enforcedPolicies map[string]bool
	// denied has what each service account needs and may not do.
	denied      map[lease.Ref][]string
	uncompacted bool
}

type workloads struct {
	pods       []*corev1.Pod
	daemonSets []*appsv1.DaemonSet
}

// entry is one of the chart's drivers, as the webhook applies it.
type entry struct {
	namespace string
	selector  labels.Selector
	// text is the selector as the values have it.
	text string
	entrySettings
}

type entrySettings struct {
	ServiceAccount string         `json:"serviceAccount"`
	Sidecar        inject.Options `json:"sidecar"`
}

func (e entry) selects(namespace string, podLabels map[string]string) bool {
	return namespace == e.namespace && e.selector.Matches(labels.Set(podLabels))
}

// compacting is a store that keeps old revisions until somebody discards them.
type compacting interface {
	Uncompacted(context.Context) (bool, error)
}

func read(ctx context.Context, c *client.Client) (in installation, err error) {
	if in.workloads, err = readWorkloads(ctx, c); err != nil {
		return in, err
	}
	if in.facts, err = status.NodeFacts(ctx, c); err != nil {
		return in, err
	}
	in.namespace = c.Namespace
	var group errgroup.Group
	group.Go(objects.ListInto(ctx, &in.facts.PVs, c.Kube.CoreV1().PersistentVolumes().List))
	group.Go(objects.ListInto(ctx, &in.facts.Classes, c.Kube.StorageV1().StorageClasses().List))
	group.Go(objects.ListInto(ctx, &in.networkPolicies, c.Kube.NetworkingV1().NetworkPolicies("").List))
	group.Go(func() (err error) { in.controller, err = leader.Look(ctx, c).Confirm(ctx, c); return err })
	group.Go(func() (err error) {
		in.entries, err = readEntries(ctx, c)
		in.webhookGone = apierrors.IsNotFound(err)
		return unlessMissing(err)
	})
	group.Go(func() (err error) { in.enforcedPolicies, err = readPolicies(ctx, c); return err })
	group.Go(func() (err error) { in.denied, err = readDenied(ctx, c, in.pods); return err })
	group.Go(func() error {
		controller, err := c.Kube.AppsV1().Deployments(c.Namespace).Get(ctx, controllerName, metav1.GetOptions{})
		if err == nil {
			in.image = controller.Spec.Template.Spec.Containers[0].Image
		}
		return unlessMissing(err)
	})
	if store, ok := c.Store.(compacting); ok {
		group.Go(func() (err error) { in.uncompacted, err = store.Uncompacted(ctx); return err })
	}
	err = group.Wait()
	return in, err
}

func readWorkloads(ctx context.Context, c *client.Client) (w workloads, err error) {
	if c.Kube == nil {
		return w, client.ErrNoKubernetes
	}
	var group errgroup.Group
	group.Go(objects.ListInto(ctx, &w.pods, c.Kube.CoreV1().Pods("").List))
	group.Go(objects.ListInto(ctx, &w.daemonSets, c.Kube.AppsV1().DaemonSets("").List))
	err = group.Wait()
	return w, err
}

// readEntries fails with NotFound if the chart has drivers and its webhook is gone.
func readEntries(ctx context.Context, c *client.Client) ([]entry, error) {
	settings, err := c.Kube.CoreV1().ConfigMaps(c.Namespace).Get(ctx, webhookName, metav1.GetOptions{})
	if err != nil {
		return nil, unlessMissing(err)
	}
	var config struct{ Drivers map[string]entrySettings }
	if err := json.Unmarshal([]byte(settings.Data["config.json"]), &config); err != nil {
		return nil, fmt.Errorf("ConfigMap %s: %w", webhookName, err)
	}
	hooks, err := c.Kube.AdmissionregistrationV1().MutatingWebhookConfigurations().Get(ctx, webhookName, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	var entries []entry
	for _, hook := range hooks.Webhooks {
		selector, err := metav1.LabelSelectorAsSelector(hook.ObjectSelector)
		if err != nil || hook.ClientConfig.Service == nil || hook.ClientConfig.Service.Path == nil {
			return nil, fmt.Errorf("webhook %s is not as the chart makes it", hook.Name)
		}
		entries = append(entries, entry{
			namespace: hook.NamespaceSelector.MatchLabels[corev1.LabelMetadataName], selector: selector, text: labels.Set(hook.ObjectSelector.MatchLabels).String(),
			entrySettings: config.Drivers[path.Base(*hook.ClientConfig.Service.Path)],
		})
	}
	return entries, nil
}

func readPolicies(ctx context.Context, c *client.Client) (map[string]bool, error) {
	api := c.Kube.AdmissionregistrationV1()
	policies, err := objects.List[admissionv1.ValidatingAdmissionPolicy](ctx, api.ValidatingAdmissionPolicies().List, metav1.ListOptions{})
	if err != nil {
		return nil, unlessMissing(err)
	}
	bindings, err := objects.List[admissionv1.ValidatingAdmissionPolicyBinding](ctx, api.ValidatingAdmissionPolicyBindings().List, metav1.ListOptions{})
	enforced := map[string]bool{}
	for _, policy := range policies {
		enforced[policy.Name] = slices.ContainsFunc(bindings, func(b *admissionv1.ValidatingAdmissionPolicyBinding) bool {
			return b.Spec.PolicyName == policy.Name && slices.Contains(b.Spec.ValidationActions, admissionv1.Deny)
		})
	}
	return enforced, err
}

func unlessMissing(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func accountOf(spec corev1.PodSpec) string { return cmp.Or(spec.ServiceAccountName, "default") }

func byName(a, b lease.Ref) int { return strings.Compare(a.String(), b.String()) }

func listed(items []string) string { return strings.Join(items, ", ") }
