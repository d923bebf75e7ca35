package deploy_test

import (
	"strconv"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/csi-fence/csi-fence/lease/leasetest"
)

// record is a Lease as the admission policy sees it.
func record(name, holder string, token int) *coordinationv1.Lease {
	kind, _, _ := strings.Cut(name, "-")
	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"csi-fence.io/kind": kind}}}
	if holder != "" {
		lease.Spec.HolderIdentity = &holder
	}
	if kind == "volume" {
		lease.Annotations = map[string]string{"csi-fence.io/token": strconv.Itoa(token)}
		if holder != "" {
			lease.Finalizers = []string{"csi-fence.io/held"}
		}
	}
	return lease
}

func changed(lease *coordinationv1.Lease, change func(*coordinationv1.Lease)) *coordinationv1.Lease {
	change(lease)
	return lease
}

func (c cluster) bind(t *testing.T, in, kind, role, accountNamespace, account string) {
	must(c.RbacV1().RoleBindings(in).Create(t.Context(), &rbacv1.RoleBinding{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"},
		RoleRef:    rbacv1.RoleRef{Kind: kind, Name: role},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: accountNamespace, Name: account}},
	}, create))
}

func (c cluster) testAdmissionPolicy(t *testing.T) {
	ctx := t.Context()
	for _, node := range []string{"n1", "n10"} {
		must(c.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}, create))
	}
	// This is what the controller manager would aggregate into edit. Drivers often have it everywhere, for leader election.
	const edit = "system:aggregate-to-edit"
	c.addAccount(t, "tenant", "app")
	c.bind(t, "tenant", "ClusterRole", edit, "tenant", "app")
	c.addAccount(t, "broad", "driver")
	c.bind(t, namespace, "ClusterRole", edit, "broad", "driver")
	c.addAccount(t, "upgrades", "plan")
	c.bind(t, namespace, "Role", "csi-fence-operator", "upgrades", "plan")
	c.addAccount(t, "database", "verifier")
	c.bind(t, namespace, "Role", "csi-fence-reader", "database", "verifier")

	type leases = coordinationclient.LeaseInterface
	as := func(accountNamespace, account, node string) leases {
		return kubernetes.NewForConfigOrDie(c.as(t, accountNamespace, account, node)).CoordinationV1().Leases(namespace)
	}
	admin, n1, n10 := c.CoordinationV1().Leases(namespace), as("storage", "disk-node", "n1"), as("storage", "disk-node", "n10")
	tenant, broad, unbound := as("tenant", "app", "n1"), as("broad", "driver", "n1"), as("storage", "disk-node", "")
	controller, operator, reader := as(namespace, "csi-fence-controller", "n10"), as("upgrades", "plan", "n10"), as("database", "verifier", "n1")
	leasetest.Eventually(t, "the API server has learnt of the last binding", func() bool {
		_, err := reader.List(ctx, metav1.ListOptions{})
		return err == nil
	})
	dryRun := []string{metav1.DryRunAll}
	leasetest.Eventually(t, "the policy is in force", func() bool {
		_, err := n1.Create(ctx, record("cluster", "", 0), metav1.CreateOptions{DryRun: dryRun})
		return err != nil && strings.Contains(err.Error(), "ValidatingAdmissionPolicy")
	})
	for _, lease := range []*coordinationv1.Lease{
		record("volume-held", "n1/pod-a", 10), record("volume-free", "", 10), record("node-1", "n1", 0), record("cluster", "", 0),
	} {
		must(admin.Create(ctx, lease, create))
	}
	write := func(lease *coordinationv1.Lease) func(leases) error {
		return func(client leases) error {
			old, err := admin.Get(ctx, lease.Name, metav1.GetOptions{})
			if err != nil {
				_, err = client.Create(ctx, lease, metav1.CreateOptions{DryRun: dryRun})
				return err
			}
			lease.ResourceVersion = old.ResourceVersion
			_, err = client.Update(ctx, lease, metav1.UpdateOptions{DryRun: dryRun})
			return err
		}
	}
	remove := func(name string) func(leases) error {
		return func(client leases) error { return client.Delete(ctx, name, metav1.DeleteOptions{DryRun: dryRun}) }
	}
	removeAll := func(client leases) error {
		return client.DeleteCollection(ctx, metav1.DeleteOptions{DryRun: dryRun}, metav1.ListOptions{})
	}
	get := func(client leases) error { _, err := client.Get(ctx, "volume-held", metav1.GetOptions{}); return err }
	free, steal := write(record("volume-held", "", 10)), write(record("volume-held", "n10/pod-b", 11))

	for _, test := range []struct {
		name    string
		who     leases
		do      func(leases) error
		refusal string
	}{
		{"a node takes a new volume", n10, write(record("volume-new", "n10", 1)), ""},
		{"a node takes a free volume", n10, write(record("volume-free", "n10/pod-b", 11)), ""},
		{"a node rewrites a free volume as free", n10, write(record("volume-free", "", 10)), ""},
		{"the holder changes its writer", n1, write(record("volume-held", "n1/pod-b", 11)), ""},
		{"the holder frees its volume", n1, free, ""},
		{"a node writes its first heartbeat", n10, write(record("node-10", "n10", 0)), ""},
		{"a node renews its heartbeat", n1, write(record("node-1", "n1", 0)), ""},
		{"another node steals", n10, steal, "held by node n1"},
		{"another node frees", n10, free, "held by node n1"},
		{"another node forges a heartbeat", n10, write(record("node-1", "n1", 0)), "held by node n1"},
		{"a node takes a volume for another", n1, write(record("volume-free", "n10", 11)), "its own name"},
		{"a node makes a record for another", n1, write(record("node-10", "n10", 0)), "its own name"},
		{"a node disowns its record", n1, write(record("node-1", "", 0)), "its own name"},
		{"a node lowers a free token", n1, write(record("volume-free", "n1", 9)), "never goes down"},
		{"the holder lowers its token", n1, write(record("volume-held", "n1/pod-a", 9)), "never goes down"},
		{"the holder frees with another token", n1, write(record("volume-held", "", 11)), "keeps its token"},
		{"the holder drops its token", n1, write(changed(record("volume-held", "", 0), func(l *coordinationv1.Lease) { l.Annotations = nil })), "token"},
		{"the holder drops the finalizer", n1, write(changed(record("volume-held", "n1", 10), func(l *coordinationv1.Lease) { l.Finalizers = nil })), "finalizer"},
		{"a node hides a record", n1, write(changed(record("volume-free", "", 10), func(l *coordinationv1.Lease) { l.Labels = nil })), "only volume and node"},
		{"a node changes the mode", n1, write(record("cluster", "", 0)), "only volume and node"},
		{"a node leads the controllers", n1, write(&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "csi-fence-controller"}}), "only volume and node"},
		{"a token with no node frees", unbound, free, "only a node's proxy"},
		{"a driver with wide rights deletes its volume", broad, remove("volume-held"), "deletes none"},
		{"a driver with wide rights deletes a free volume", broad, remove("volume-free"), "deletes none"},
		{"a driver with wide rights deletes everything", broad, removeAll, "deletes none"},
		{"a Lease that is no record is not ours to guard", broad, write(&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "other"}}), ""},
		{"a tenant on the holder's node frees", tenant, free, "cannot update"},
		{"a tenant steals", tenant, steal, "cannot update"},
		{"a tenant deletes", tenant, remove("volume-held"), "cannot delete"},
		{"a reader reads", reader, get, ""},
		{"a reader frees", reader, free, "cannot update"},
		{"the controller frees", controller, free, ""},
		{"the controller collects", controller, remove("volume-free"), ""},
		{"an operator's pod opens a window", operator, write(record("cluster", "", 0)), ""},
	} {
		switch err := test.do(test.who); {
		case test.refusal == "" && err != nil:
			t.Errorf("%s: %v", test.name, err)
		case test.refusal != "" && (err == nil || !strings.Contains(err.Error(), test.refusal)):
			t.Errorf("%s: got %v, want a refusal with %q", test.name, err, test.refusal)
		}
	}
}
