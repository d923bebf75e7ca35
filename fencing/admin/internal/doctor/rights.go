package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/lease"
)

// A need is some verbs on one resource. Without a namespace it is for the whole cluster.
type need struct{ namespace, group, resource, verbs string }

var (
	proxyNeeds = []need{
		{resource: "pods", verbs: "list watch"}, {resource: "nodes", verbs: "get"}, {resource: "events", verbs: "create"},
		{resource: "persistentvolumeclaims", verbs: "get"}, {resource: "persistentvolumes", verbs: "get"},
		{group: "storage.k8s.io", resource: "storageclasses", verbs: "get"},
	}
	controllerNeeds = []need{
		{resource: "pods", verbs: "watch delete"}, {resource: "nodes", verbs: "watch patch"}, {resource: "events", verbs: "create"},
		{resource: "persistentvolumeclaims", verbs: "watch"}, {resource: "persistentvolumes", verbs: "watch"},
		{group: "storage.k8s.io", resource: "volumeattachments", verbs: "watch patch delete"},
		{namespace: corev1.NamespaceNodeLease, group: "coordination.k8s.io", resource: "leases", verbs: "watch"},
	}
)

// needsOf returns the rights without which a proxy or a controller fails. Other pods need none.
func needsOf(pod *corev1.Pod, leaseNamespace string) []need {
	records := []need{{namespace: leaseNamespace, group: "coordination.k8s.io", resource: "leases", verbs: "get list watch create update"}}
	sidecars := sidecarsOf(pod.Spec)
	switch {
	case pod.Namespace == leaseNamespace && accountOf(pod.Spec) == controllerName:
		return slices.Concat(controllerNeeds, records)
	case len(sidecars) == 0:
		return nil
	case slices.ContainsFunc(sidecars[0].Args, func(arg string) bool { return strings.HasSuffix(arg, "store=etcd") }):
		return proxyNeeds
	default:
		return slices.Concat(proxyNeeds, records)
	}
}

// readDenied asks the API server, so that it does not matter which Role gives a right.
func readDenied(ctx context.Context, c *client.Client, pods []*corev1.Pod) (map[lease.Ref][]string, error) {
	denied, asked := map[lease.Ref][]string{}, map[lease.Ref]bool{}
	for _, pod := range pods {
		account, needs := lease.Ref{Namespace: pod.Namespace, Name: accountOf(pod.Spec)}, needsOf(pod, c.Namespace)
		if len(needs) == 0 || asked[account] {
			continue
		}
		asked[account] = true
		for _, n := range needs {
			for verb := range strings.FieldsSeq(n.verbs) {
				review, err := c.Kube.AuthorizationV1().SubjectAccessReviews().Create(ctx, &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
					User:               "system:serviceaccount:" + account.Namespace + ":" + account.Name,
					Groups:             []string{"system:authenticated", "system:serviceaccounts", "system:serviceaccounts:" + account.Namespace},
					ResourceAttributes: &authorizationv1.ResourceAttributes{Namespace: n.namespace, Group: n.group, Resource: n.resource, Verb: verb},
				}}, metav1.CreateOptions{})
				if err != nil {
					return nil, fmt.Errorf("check the rights of service account %s: %w", account, err)
				}
				if !review.Status.Allowed {
					denied[account] = append(denied[account], verb+" "+n.resource)
				}
			}
		}
	}
	return denied, nil
}
