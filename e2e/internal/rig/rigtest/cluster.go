package rigtest

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

// Cluster is one test's nodes, volumes and corner of a store. The test fails if a volume ever has two writers.
type Cluster struct {
	// Name is the namespace of records, claims and pods, and the start of every other name.
	Name, Driver string
	Store        lease.Store
	// StoreFlags lead a command straight to the store, with every permission.
	StoreFlags []string
	// Kube is nil on the etcd store.
	Kube    kubernetes.Interface
	Storage *rig.Storage

	t   testing.TB
	dir string
}

var clusters atomic.Int64

// New returns a cluster with no nodes.
func New(t testing.TB, kind StoreKind) *Cluster {
	t.Helper()
	c := &Cluster{Name: fmt.Sprint("c", clusters.Add(1)), t: t, dir: shortTempDir(t)}
	c.Driver, c.Storage = c.Name+".csi.test", &rig.Storage{Dir: filepath.Join(c.dir, "storage")}
	if kind == Kube {
		c.openKube()
	} else {
		c.openEtcd()
	}
	return c
}

// Run runs a command against the store, and returns what it printed.
func (c *Cluster) Run(args ...string) (string, error) {
	output, err := rig.Command(Binary(c.t), slices.Concat(args, c.StoreFlags)...).CombinedOutput()
	return string(output), err
}

// Eventually polls until done reports true.
func (c *Cluster) Eventually(what string, done func() bool) {
	c.t.Helper()
	leasetest.Eventually(c.t, what, done)
}

// Pause returns a pause that ends with the test at the latest.
func (c *Cluster) Pause() *rig.Pause {
	pause := rig.NewPause()
	c.t.Cleanup(pause.Resume)
	return pause
}

// Events returns those of the cluster's claims and pods.
func (c *Cluster) Events() []corev1.Event {
	c.t.Helper()
	list, err := c.Kube.CoreV1().Events(c.Name).List(c.t.Context(), metav1.ListOptions{})
	Must(c.t, err)
	return list.Items
}

// AwaitEvent waits for an Event about a pod or a claim, with these phrases in its message.
func (c *Cluster) AwaitEvent(object, reason string, phrases ...string) {
	c.t.Helper()
	c.Eventually(fmt.Sprintf("%s has the Event %s with %q", object, reason, phrases), func() bool {
		return slices.ContainsFunc(c.Events(), func(e corev1.Event) bool {
			return e.InvolvedObject.Name == object && e.Reason == reason && containsAll(e.Message, phrases)
		})
	})
}

func containsAll(text string, phrases []string) bool {
	return !slices.ContainsFunc(phrases, func(phrase string) bool { return !strings.Contains(text, phrase) })
}

// MustSay ends the test unless text has every phrase.
func MustSay(t testing.TB, text string, phrases ...string) {
	t.Helper()
	if !containsAll(text, phrases) {
		t.Fatalf("want all of %q in:\n%s", phrases, text)
	}
}
