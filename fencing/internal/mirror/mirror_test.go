package mirror

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-fence/csi-fence/fencing/internal/records"
	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/etcd"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func podOn(name, node string) *corev1.Pod {
	source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "db", Name: name, UID: types.UID(name)},
		Spec:       corev1.PodSpec{NodeName: node, Volumes: []corev1.Volume{{Name: "disk", VolumeSource: source}}},
		Status:     corev1.PodStatus{Phase: corev1.PodRunning},
	}
}

// versionPatches has each patch change the object's resource version, as a real API server does.
func versionPatches(client *fake.Clientset) {
	version := 0
	client.PrependReactor("patch", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		patch := action.(clienttesting.PatchActionImpl)
		version++
		patch.Patch = bytes.Replace(patch.Patch, []byte(`"uid"`), fmt.Appendf(nil, `"resourceVersion":"%d","uid"`, version), 1)
		return clienttesting.ObjectReaction(client.Tracker())(patch)
	})
}

func TestTheMirrorFollowsTheRecordsAndWritesOnlyChanges(t *testing.T) {
	store, err := etcd.New(etcd.Config{Endpoints: []string{"http://" + leasetest.StartEtcd(t, "http")}})
	must(t, err)
	defer store.Close()
	modes, key := []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}, lease.VolumeKey{Driver: "disk.csi.test", ID: "vol-1"}
	client := fake.NewClientset(podOn("old", "n1"), podOn("new", "n1"), podOn("helper", "n1"), podOn("elsewhere", "n2"),
		&storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: "n1"}, Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: key.Driver}}}},
		&corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: "db", Name: "data", UID: "data", Annotations: map[string]string{"team": "db"}},
			Spec:       corev1.PersistentVolumeClaimSpec{VolumeName: "pv", AccessModes: modes},
		},
		&corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}, Spec: corev1.PersistentVolumeSpec{
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: key.Driver, VolumeHandle: key.ID}},
		}})
	versionPatches(client)
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()

	proxy := lease.Node{NodeKey: lease.NodeKey{Driver: key.Driver, Node: "n1", Journal: "j"}, Interval: time.Hour, Mode: lease.ModeEnforce}
	beat := func() {
		proxy.Beat++
		proxy, err = lease.Put(ctx, store, proxy)
		must(t, err)
	}
	volume := lease.Volume{Subject: lease.Subject{VolumeKey: key}}
	grant := func(scope lease.Scope, writer lease.PodUID) {
		volume.Token++
		volume.Hold = &lease.Hold{Node: "n1", Journal: "j", Policy: lease.Policy{Scope: scope}, Writer: lease.Pod{UID: writer}}
		volume, err = lease.Put(ctx, store, volume)
		must(t, err)
	}
	onClaim := func() map[string]string {
		claim, err := client.CoreV1().PersistentVolumeClaims("db").Get(ctx, "data", metav1.GetOptions{})
		must(t, err)
		return claim.Annotations
	}
	// await takes the token on the claim, and those on the pods old, new, helper and elsewhere.
	await := func(claim string, pods [4]string) {
		t.Helper()
		leasetest.Eventually(t, "the claim has token "+claim, func() bool {
			var got [4]string
			for i, name := range []string{"old", "new", "helper", "elsewhere"} {
				pod, err := client.CoreV1().Pods("db").Get(ctx, name, metav1.GetOptions{})
				must(t, err)
				got[i] = pod.Annotations[podTokenPrefix+"disk"]
			}
			return got == pods && onClaim()["csi-fence.io/token"] == claim
		})
	}
	patches := func() (count int) {
		for _, action := range client.Actions() {
			if action.GetVerb() == "patch" {
				count++
			}
		}
		return count
	}

	beat()
	grant(lease.ScopePod, "old")
	var cache records.Cache
	running.Go(func() { cache.Run(ctx, store, func() {}, func(error) {}) })
	running.Go(func() {
		Run(ctx, client, informers.NewSharedInformerFactory(client, 0), &cache, &Coverage{}, slog.New(slog.DiscardHandler))
	})
	await("1", [4]string{"1"})

	proxy.Stopped = true
	beat()
	leasetest.Eventually(t, "the cache has the stop", func() bool { s, _ := cache.Snapshot(); return s.Nodes[0].Stopped })
	grant(lease.ScopePod, "new")
	await("2", [4]string{"1", "2"})
	if got, verdict := patches(), onClaim()["csi-fence.io/verdict"]; got != 4 || verdict != "protected" {
		t.Errorf("two grants and a proxy's restart made %d patches and the verdict %s, want 4 and protected", got, verdict)
	}

	grant(lease.ScopeNode, "")
	await("3", [4]string{"3", "3", "3"})

	must(t, store.Delete(ctx, proxy.Name(), proxy.Revision))
	await("", [4]string{})
	if got := onClaim(); len(got) != 1 {
		t.Errorf("with nothing wrapped, the claim has %v", got)
	}
}
