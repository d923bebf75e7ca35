package gate

import (
	"fmt"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/lease"
)

func setScope(t *testing.T, c *rigtest.Cluster, v *rigtest.Volume, value string) {
	t.Helper()
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%q}}}`, fencing.ScopeAnnotation, value)
	_, err := c.Kube.CoreV1().PersistentVolumeClaims(c.Name).Patch(t.Context(), v.Claim, types.MergePatchType, patch, metav1.PatchOptions{})
	rigtest.Must(t, err)
}

func TestScopeComesFromTheClaimThePVTheClassAndThenTheFlag(t *testing.T) {
	c := on(t, rigtest.Kube)
	plain, flagged := c.Node("plain"), c.Node("flagged", "--scope", "node")
	for _, test := range []struct {
		node   *rigtest.Node
		volume rigtest.Volume
		want   lease.Scope
	}{
		{plain, rigtest.Volume{Claim: "default"}, lease.ScopePod},
		{plain, rigtest.Volume{Claim: "shared", Volume: readWriteMany}, lease.ScopeOff},
		{plain, rigtest.Volume{Claim: "inline", Volume: rig.Volume{Inline: true, Unstaged: true}}, lease.ScopeOff},
		{plain, rigtest.Volume{Claim: "as-typed", OnClaim: scope(" Node\n")}, lease.ScopeNode},
		{flagged, rigtest.Volume{Claim: "flag"}, lease.ScopeNode},
		{flagged, rigtest.Volume{Claim: "class", OnClass: scope("pod")}, lease.ScopePod},
		{flagged, rigtest.Volume{Claim: "pv", OnPV: scope("off"), OnClass: scope("pod")}, lease.ScopeOff},
		{flagged, rigtest.Volume{Claim: "claim", OnClaim: scope("pod"), OnPV: scope("off"), OnClass: scope("node")}, lease.ScopePod},
	} {
		v := c.Add(test.volume)
		test.node.Pod(v.Claim, v).Start()
		got := lease.ScopeOff
		if record := v.Record(); record.Revision != "" {
			got = record.Hold.Policy.Scope
		}
		if got != test.want {
			t.Errorf("volume %s has scope %s, want %s", v.Claim, got, test.want)
		}
	}
}

func TestATenantCannotAskForAutomaticFailover(t *testing.T) {
	c := on(t, rigtest.Kube)
	n, auto := c.Node("n1"), map[string]string{fencing.FailoverAnnotation: "auto"}
	for want, volume := range map[lease.Failover]rigtest.Volume{
		lease.FailoverManual: {Claim: "on-claim", OnClaim: auto},
		lease.FailoverAuto:   {Claim: "on-class", OnClass: auto},
	} {
		v := c.Add(volume)
		if got := n.Pod(v.Claim, v).Start().AwaitToken().Hold.Policy.Failover; got != want {
			t.Errorf("volume %s has failover %s, want %s", v.Claim, got, want)
		}
	}
}

func TestAnUnknownScopeIsRefusedWithItsObjectsName(t *testing.T) {
	c := on(t, rigtest.Kube)
	n, v := c.Node("n1"), c.Add(rigtest.Volume{Claim: "data", OnClass: scope("pods")})
	pod := n.KnownPod("db", v)
	pod.Refused(rigtest.Mount, codes.Aborted, "StorageClass "+v.PV, `"pods"`)
	mustNotReachDriver(t, n, v, rig.Stage)
	c.AwaitEvent("db", "FenceRefused", "StorageClass "+v.PV)
	setScope(t, c, v, "pod")
	pod.Start()
}

func TestAnEditOfTheScopeAppliesWhileTheVolumeIsHeld(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2, v := c.Node("n1"), c.Node("n2"), c.Add(rigtest.Volume{Claim: "data", Overlaps: true})
	writer, local, remote := n1.Pod("writer", v).Start(), n1.Pod("local", v), n2.Pod("remote", v)
	token := writer.AwaitToken().Token
	local.Refused(rigtest.Publish, codes.Aborted, "writer")
	awaitScope := func(scope lease.Scope) lease.Volume {
		return v.Await("has scope "+string(scope), func(r lease.Volume) bool { return r.Hold != nil && r.Hold.Policy.Scope == scope })
	}

	setScope(t, c, v, "node")
	if got := awaitScope(lease.ScopeNode).Token; got != token {
		t.Errorf("the running writer's token %d became %d", token, got)
	}
	local.Start()
	remote.Refused(rigtest.Mount, codes.Aborted, "/writer", "/local")

	setScope(t, c, v, "pod")
	n1.Settle()
	awaitScope(lease.ScopeNode)
	local.Stop()
	awaitScope(lease.ScopePod)
	n1.Pod("third", v).Refused(rigtest.Publish, codes.Aborted, "writer")

	setScope(t, c, v, "off")
	free := v.AwaitFree()
	c.AwaitEvent("data", "FenceReleased", "writer", "scope-off")
	if remote.Start(); !writer.Mounted() {
		t.Error("the writer lost its mount")
	}
	v.MustBeUnchanged(free)

	// The other way round, a mounted volume is taken with no restart.
	writer.Stop()
	setScope(t, c, v, "pod")
	remote.AwaitToken()
}

func TestObserveModeRefusesNothingAndSaysWhatItWould(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2 := c.Node("n1", "--mode", "observe"), c.Node("n2", "--mode", "observe")
	v := c.Add(rigtest.Volume{Claim: "data", Overlaps: true})
	n1.Pod("first", v).Start().AwaitToken()
	for name, n := range map[string]*rigtest.Node{"near": n1, "far": n2} {
		n.KnownPod(name, v).Do(rigtest.Mount)
		c.AwaitEvent(name, "FenceWouldRefuse", "/first")
		n.Await("names the second writer", func(r lease.Node) bool {
			return slices.ContainsFunc(r.Notes, func(note lease.Note) bool { return note.Kind == lease.NoteTwoWriters && note.Pod.Name == name })
		})
	}

	pod := n1.Pod("in-outage", c.Volume("other"))
	n1.Tap.Partition()
	pod.Do(rigtest.Mount)
	pod.SetRunning(true)
	n1.Tap.Heal()
	pod.AwaitToken()
}

func TestTheModeOverrideActsOnOpenCallsAndOutlivesARestart(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		override := func(settings lease.Cluster) {
			_, err := lease.Update(t.Context(), c.Store, lease.ClusterName, func(r *lease.Cluster) error {
				r.Mode, r.DriverModes = settings.Mode, settings.DriverModes
				return nil
			})
			rigtest.Must(t, err)
		}
		n1, n2, v := c.Node("n1"), c.Node("n2"), c.Add(rigtest.Volume{Claim: "data", Overlaps: true})
		n1.Pod("first", v).Start()
		outcome := n2.KnownPod("second", v).Begin(rigtest.Mount)
		n2.AwaitNote(v, lease.NoteWaiting)
		override(lease.Cluster{Mode: lease.ModeObserve})
		rigtest.Must(t, outcome())

		n2.Settle()
		third, fourth := n2.Pod("third", v), n2.Pod("fourth", v)
		n2.Tap.Partition()
		n2.Restart()
		third.Do(rigtest.Publish)
		n2.Tap.Heal()

		override(lease.Cluster{Mode: lease.ModeObserve, DriverModes: map[string]lease.Mode{c.Driver: lease.ModeEnforce}})
		n2.Await("enforces", func(r lease.Node) bool { return r.Mode == lease.ModeEnforce })
		fourth.Refused(rigtest.Publish, codes.Aborted, "held by")
	})
}

func TestObserveModeStillRefusesToPublishWhatTheProxyUnstaged(t *testing.T) {
	c := on(t, rigtest.Kube)
	n, v := c.Node("n1"), c.Volume("data")
	forgotten := n.Pod("forgotten", v)
	forgotten.Do(rigtest.Stage)
	forgotten.Delete()
	v.Await("is free", func(r lease.Volume) bool { return r.Hold == nil })

	n.Flags = append(n.Flags, "--mode", "observe")
	n.Restart()
	n.Pod("next", v).Refused(rigtest.Publish, codes.Aborted, "was unstaged on node")
	mustNotReachDriver(t, n, v, rig.Publish)
	n.AwaitNote(v, lease.NoteSealed, "unstaged by the proxy")
}

func TestASwitchToObserveAdmitsNoOpenCallWhosePodHasGone(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2, v := c.Node("n1"), c.Node("n2"), c.Add(rigtest.Volume{Claim: "data", Overlaps: true})
	n1.Pod("holder", v).Start()
	gone := n2.Pod("gone", v)
	gone.Delete()
	n2.Settle()
	outcome := gone.Begin(rigtest.Mount) // kubelet's last retry
	n2.Settle()

	_, err := lease.Update(t.Context(), c.Store, lease.ClusterName, func(r *lease.Cluster) error {
		r.Mode = lease.ModeObserve
		return nil
	})
	rigtest.Must(t, err)
	if err := outcome(); status.Code(err) != codes.Aborted {
		t.Errorf("got %v, want Aborted", err)
	}
	mustNotReachDriver(t, n2, v, rig.Stage)
}
