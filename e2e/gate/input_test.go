package gate

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease"
)

func TestACallThatKubeletWouldNeverMakeChangesNothing(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n, v, ctx := c.Node("n1"), c.Volume("data"), t.Context()
	target, staging := n.Kubelet.TargetPath(n.Pod("db", v).Mount), n.Kubelet.StagingPath(v.Volume)

	calls := map[rig.Method]func(node csi.NodeClient, id, path string, capability *csi.VolumeCapability) error{
		rig.Stage: func(node csi.NodeClient, id, path string, capability *csi.VolumeCapability) error {
			_, err := node.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{VolumeId: id, StagingTargetPath: path, VolumeCapability: capability})
			return err
		},
		rig.Publish: func(node csi.NodeClient, id, path string, capability *csi.VolumeCapability) error {
			_, err := node.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{VolumeId: id, TargetPath: path, VolumeCapability: capability})
			return err
		},
		rig.Unpublish: func(node csi.NodeClient, id, path string, _ *csi.VolumeCapability) error {
			_, err := node.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: path})
			return err
		},
		rig.Unstage: func(node csi.NodeClient, id, path string, _ *csi.VolumeCapability) error {
			_, err := node.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: path})
			return err
		},
	}
	for method, call := range calls {
		good, otherKind := target, staging
		if method == rig.Stage || method == rig.Unstage {
			good, otherKind = staging, target
		}
		refused := func(id, path string, capability *csi.VolumeCapability, phrase string) {
			t.Helper()
			answer := status.Convert(n.Kubelet.Call(func(node csi.NodeClient) error { return call(node, id, path, capability) }))
			if answer.Code() != codes.InvalidArgument || !strings.Contains(answer.Message(), phrase) || len(answer.Message()) > 1000 {
				t.Errorf("%s of %.20q at %.200q got %s %q, want InvalidArgument with %q", method, id, path, answer.Code(), answer.Message(), phrase)
			}
			if n.Driver.Count(rig.Call{Method: method, VolumeID: id}) > 0 {
				t.Errorf("%s of %.20q at %.200q reached the driver", method, id, path)
			}
		}
		refused("", good, v.Capability(), "volume ID is missing")
		refused(strings.Repeat("x", 4096), good, v.Capability(), "4096 bytes")
		refused(v.ID, "", v.Capability(), "path is missing")
		for _, path := range []string{
			filepath.Join(n.Dir, "elsewhere"), otherKind, good[1:], good + "/", good + "/../../x", good + "\n", "/" + strings.Repeat("x", 5000) + good,
		} {
			refused(v.ID, path, v.Capability(), "not one that kubelet makes")
		}
		if method == rig.Stage || method == rig.Publish {
			refused(v.ID, good, nil, "capability is missing")
		}
	}

	records, err := c.Store.List(ctx, lease.Filter{Kind: lease.KindVolume})
	if rigtest.Must(t, err); len(records) > 0 {
		t.Fatalf("the store has %v", records)
	}
	awaitEmptyJournal(t, c, n)
}

func TestAVolumeIDMayHaveAnyCharacters(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n1, n2 := c.Node("n1"), c.Node("n2")
		ids := []string{"nfs.local#/exports/a b#pvc-1#", "../../escape", "Data", "data", "\x00\x1b[2J\r\n\"'%s,=", "卷🔒\u202e", strings.Repeat("\x01", 4095)}
		var holders, rivals []*rigtest.Pod
		for i, id := range ids {
			v := c.Add(rigtest.Volume{Claim: fmt.Sprint("v", i), Volume: rig.Volume{ID: id}})
			holders, rivals = append(holders, n1.Pod(fmt.Sprint("holder", i), v).Start()), append(rivals, n2.Pod(fmt.Sprint("rival", i), v))
			if got := v.Record().ID; got != id {
				t.Fatalf("the record has the ID %q, want %q", got, id)
			}
		}
		n1.Restart()
		for i := range ids {
			rivals[i].Refused(rigtest.Mount, codes.Aborted, holders[i].Name)
			holders[i].Stop()
			rivals[i].Start()
		}
	})
}

func TestADamagedRecordIsNeverFreeAndBlocksOnlyItsVolume(t *testing.T) {
	edits := map[string]struct {
		edit   func(*lease.Record)
		phrase string
	}{
		"holder-cleared": {func(r *lease.Record) { r.Holder = "" }, "edited by hand"},
		"token-lowered":  {func(r *lease.Record) { r.Fields["token"] = "1" }, "edited by hand"},
		"emptied":        {func(r *lease.Record) { r.Holder, r.Journal, r.Fields = "", "", nil }, "no format version"},
		"newer":          {func(r *lease.Record) { r.Fields["format"] = "99" }, "upgrade"},
	}
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n1, n2, ctx := c.Node("n1"), c.Node("n2"), t.Context()
		for name, damage := range edits {
			v := c.Volume(name)
			writer, rival := n1.Pod("writer-"+name, v).Start(), n2.Pod("rival-"+name, v)
			sound, err := lease.Encode(writer.AwaitToken())
			rigtest.Must(t, err)
			record, err := c.Store.Get(ctx, v.Name())
			rigtest.Must(t, err)
			damage.edit(&record)
			sound.Revision, err = c.Store.Swap(ctx, record)
			rigtest.Must(t, err)

			rival.Refused(rigtest.Mount, codes.Aborted, string(v.Name()), damage.phrase)
			n1.AwaitNote(v, lease.NoteDamaged, damage.phrase)
			writer.Do(rigtest.Mount)
			n2.Pod("bystander-"+name, c.Volume("beside-"+name)).Start()
			writer.Stop()
			rival.Refused(rigtest.Mount, codes.Aborted, damage.phrase)

			// This swap succeeds only if no proxy has overwritten the damage.
			_, err = c.Store.Swap(ctx, sound)
			rigtest.Must(t, err)
			rival.Start()
		}
	})
}

func TestADamagedJournalEntryBlocksOnlyItsVolume(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n1, n2 := c.Node("n1"), c.Node("n2")
	for name, damage := range map[string]func(string) string{
		"empty":     func(string) string { return "" },
		"truncated": func(entry string) string { return entry[:len(entry)/2] },
		"flipped":   func(entry string) string { return strings.Replace(entry, "mounted", "Mounted", 1) },
		"newer":     func(entry string) string { return strings.Replace(entry, `"format":1`, `"format":99`, 1) },
	} {
		v := c.Volume(name)
		writer, rival := n1.Pod("writer-"+name, v).Start(), n2.Pod("rival-"+name, v)
		held, file := writer.AwaitToken(), filepath.Join(n1.StateDir, "volumes", string(v.Name())+".json")
		n1.Proxy.Kill()
		damaged := damage(readFile(t, file))
		rigtest.Must(t, os.WriteFile(file, []byte(damaged), 0o600))
		n1.Start()

		advice := "move it away"
		if name == "newer" {
			advice = "upgrade this one"
		}
		n1.Pod("local-"+name, v).Refused(rigtest.Publish, codes.Aborted, file, advice)
		n1.AwaitNote(v, lease.NoteDamaged, file)
		rival.Refused(rigtest.Mount, codes.Aborted, writer.Name)
		n1.Pod("bystander-"+name, c.Volume("beside-"+name)).Start()
		if v.MustBeUnchanged(held); readFile(t, file) != damaged {
			t.Fatalf("the %s entry was overwritten", name)
		}

		rigtest.Must(t, os.Remove(file))
		writer.Retry(rigtest.Mount)
		if token := writer.AwaitToken().Token; token != held.Token {
			t.Fatalf("the repair moved the writer's token from %d to %d", held.Token, token)
		}
		writer.Stop()
		rival.Start()
	}
}

func TestAJournalThatIsNotThisProxysStopsItsStart(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n, v := c.Node("n1"), c.Volume("data")
	held := n.Pod("db", v).Start().AwaitToken()
	n.Proxy.Kill()
	rigtest.MustSay(t, n.FailToStart("--node-name", "clone"), "belongs to node "+n.Name)

	other := c.Machine("other")
	other.Driver.Name = "other.csi.test"
	rigtest.Must(t, other.Driver.Start())
	rigtest.MustSay(t, n.FailToStart("--csi-address", other.Driver.Socket), "belongs to driver "+c.Driver)

	identity := filepath.Join(n.StateDir, "identity.json")
	rigtest.Must(t, os.WriteFile(identity, []byte("garbage"), 0o600))
	rigtest.MustSay(t, n.FailToStart(), identity)
	rigtest.Must(t, os.Remove(identity))
	rigtest.MustSay(t, n.FailToStart(), "identity.json", "restore")
	v.MustBeUnchanged(held)
}

func TestAMissingPermissionIsNamed(t *testing.T) {
	t.Parallel()
	for _, missing := range []struct{ verb, resource string }{
		{"get", "leases"}, {"create", "leases"}, {"update", "leases"},
		{"list", "pods"}, {"get", "persistentvolumes"}, {"get", "persistentvolumeclaims"}, {"get", "storageclasses"},
	} {
		t.Run(missing.verb+"-"+missing.resource, func(t *testing.T) {
			c := on(t, rigtest.Kube)
			n, v, roles := c.Machine("n1"), c.Add(rigtest.Volume{Claim: "data", OnClass: scope("pod")}), c.Kube.RbacV1().ClusterRoles()
			pod := n.Pod("db", v)
			full, err := roles.Get(t.Context(), c.Name, metav1.GetOptions{})
			rigtest.Must(t, err)
			less := full.DeepCopy()
			for i, rule := range less.Rules {
				if slices.Contains(rule.Resources, missing.resource) {
					less.Rules[i].Verbs = append(slices.DeleteFunc(rule.Verbs, func(verb string) bool { return verb == missing.verb }), "none")
				}
			}
			less, err = roles.Update(t.Context(), less, metav1.UpdateOptions{})
			rigtest.Must(t, err, n.Driver.Start())
			n.Start()

			pod.Refused(rigtest.Mount, codes.Unavailable, fmt.Sprintf("cannot %s resource %q", missing.verb, missing.resource))
			mustNotReachDriver(t, n, v, rig.Publish)
			less.Rules = full.Rules
			_, err = roles.Update(t.Context(), less, metav1.UpdateOptions{})
			rigtest.Must(t, err)
			pod.Start()
		})
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	rigtest.Must(t, err)
	return string(data)
}
