package mode

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/proxies"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/records"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// Plan is the internal form of admin.ModePlan, which documents the fields.
type Plan struct {
	Observers  []string
	Waiters    []string
	Doubts     []string
	TwoWriters []string
}

// NewPlan implements admin.Client.PlanMode.
func NewPlan(ctx context.Context, c *client.Client, mode lease.Mode, driver string) (Plan, error) {
	var plan Plan
	snapshot, err := c.Snapshot(ctx)
	if err != nil {
		return plan, err
	}
	if plan.TwoWriters = twoWriters(snapshot, driver, c.LooksSilent); mode == lease.ModeEnforce {
		return plan, nil
	}
	change := modeChange{before: snapshot.Cluster, after: withMode(snapshot.Cluster, mode, driver)}
	weakened := slices.DeleteFunc(verdict.Latest(snapshot.Nodes, c.LooksSilent), func(n lease.Node) bool { return !change.weakens(n) })
	for _, damage := range snapshot.Damaged {
		if damage.Name.Kind() == lease.KindNode && change.mayWeakenAny() {
			plan.Doubts = append(plan.Doubts, "cannot tell which pods wait behind one proxy, of any driver, and would mount beside a holder: "+damage.Error())
		}
	}
	if len(weakened)+len(plan.Doubts) == 0 {
		return plan, nil
	}
	if mode != lease.ModeObserve {
		plan.Observers = change.describe(weakened)
	}
	for _, damage := range snapshot.Damaged {
		if damage.Name.Kind() == lease.KindVolume {
			plan.Doubts = append(plan.Doubts, "cannot tell who holds one volume, and which pods would mount beside it: "+damage.Error())
		}
	}
	if silent := slices.DeleteFunc(slices.Clone(weakened), func(n lease.Node) bool { return n.Stopped || !c.LooksSilent(n) }); len(silent) > 0 {
		plan.Doubts = append(plan.Doubts, "the proxy on "+proxies.NodesText(silent)+" does not answer, so pods that Kubernetes has forgotten may wait or run there")
	}
	blocked, err := blockedPods(ctx, c, verdict.Facts{Records: snapshot, Silent: c.LooksSilent}, change)
	if err != nil {
		plan.Doubts = append(plan.Doubts, "cannot tell which pods wait besides those that the proxies report: "+err.Error())
	}
	plan.Waiters = slices.Compact(slices.Sorted(slices.Values(append(reportedWaiters(weakened), blocked...))))
	return plan, nil
}

func twoWriters(snapshot records.Snapshot, driver string, silent func(lease.Node) bool) (lines []string) {
	for _, n := range verdict.Running(snapshot.Nodes, silent) {
		for _, note := range n.Notes {
			if note.Kind != lease.NoteTwoWriters || driver != "" && n.Driver != driver {
				continue
			}
			volume := string(note.Volume)
			if i := slices.IndexFunc(snapshot.Volumes, func(v lease.Volume) bool { return v.Name() == note.Volume }); i >= 0 {
				volume = snapshot.Volumes[i].Subject.String()
			}
			lines = append(lines, fmt.Sprintf("volume %s has two writers: %s on node %s has no token", volume, finding.PodText(note.Pod), n.Node))
		}
	}
	return lines
}

// modeChange is the cluster's record before and after a change of mode.
type modeChange struct{ before, after lease.Cluster }

// weakens reports whether a proxy that may be enforcing may stop.
func (m modeChange) weakens(n lease.Node) bool {
	before, after := m.before.ModeFor(n.Driver), m.after.ModeFor(n.Driver)
	return before != after && cmp.Or(before, n.Mode) != lease.ModeObserve && cmp.Or(after, n.DefaultMode) != lease.ModeEnforce
}

// mayWeakenAny is weakens for a proxy of which not even the driver is known.
func (m modeChange) mayWeakenAny() bool {
	drivers := slices.Concat([]string{""}, slices.Collect(maps.Keys(m.before.DriverModes)), slices.Collect(maps.Keys(m.after.DriverModes)))
	return slices.ContainsFunc(drivers, func(driver string) bool { return m.weakens(lease.Node{NodeKey: lease.NodeKey{Driver: driver}}) })
}

func (m modeChange) describe(weakened []lease.Node) (lines []string) {
	groups := map[string][]lease.Node{}
	for _, n := range weakened {
		outcome := "may only observe, since its record does not show its own --mode,"
		if m.after.ModeFor(n.Driver) == lease.ModeObserve {
			outcome = "will only observe, as was ordered for all drivers,"
		} else if n.DefaultMode == lease.ModeObserve {
			outcome = "will only observe, by its own --mode,"
		}
		text := "the proxy of driver " + n.Driver + " " + outcome
		groups[text] = append(groups[text], n)
	}
	for _, text := range slices.Sorted(maps.Keys(groups)) {
		lines = append(lines, text+" on "+proxies.NodesText(groups[text]))
	}
	return lines
}

// blockedPods asks Kubernetes, since a proxy knows of a pod only once kubelet has called for it.
func blockedPods(ctx context.Context, c *client.Client, facts verdict.Facts, change modeChange) (blocked []string, err error) {
	if c.Kube == nil {
		return nil, client.ErrNoKubernetes
	}
	var pods []*corev1.Pod
	var claims []*corev1.PersistentVolumeClaim
	var group errgroup.Group
	group.Go(objects.ListInto(ctx, &pods, c.Kube.CoreV1().Pods("").List))
	group.Go(objects.ListInto(ctx, &claims, c.Kube.CoreV1().PersistentVolumeClaims("").List))
	group.Go(objects.ListInto(ctx, &facts.PVs, c.Kube.CoreV1().PersistentVolumes().List))
	if err := group.Wait(); err != nil {
		return nil, err
	}
	judge, judged := verdict.NewJudge(facts), map[lease.Ref]verdict.Claim{}
	// A record's own names cover a PV that does not show its CSI handle, such as a migrated one.
	for _, v := range facts.Records.Volumes {
		if v.Hold != nil {
			judged[v.Claim] = judge.Volume(v)
		}
	}
	for _, pvc := range claims {
		if claim := judge.Claim(pvc); claim.Record != "" {
			judged[claim.Ref] = claim
		}
	}
	for _, object := range pods {
		pod := cluster.PodOf(object)
		for _, use := range pod.Claims {
			claim := judged[lease.Ref{Namespace: pod.Namespace, Name: use.Name}]
			if pod.Node != "" && pod.Active() && claim.Blocks(pod, use) && change.weakens(judge.ProxyRecord(pod.Node, claim.Driver)) {
				blocked = append(blocked, waiterText(pod.Pod, pod.Node))
			}
		}
	}
	return blocked, nil
}

func reportedWaiters(nodes []lease.Node) (pods []string) {
	for _, n := range nodes {
		for _, note := range n.Notes {
			if note.Kind == lease.NoteWaiting {
				pods = append(pods, waiterText(note.Pod, n.Node))
			}
		}
	}
	return pods
}

func waiterText(pod lease.Pod, node string) string {
	return cmp.Or(pod.String(), "a pod") + " on node " + node
}
