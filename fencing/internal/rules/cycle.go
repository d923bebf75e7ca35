package rules

import (
	"cmp"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// Cycle is pods that cannot start, each waiting for a volume that the next one has won.
type Cycle struct {
	// Pods are sorted from the youngest.
	Pods []Pod
	// Victim is the youngest that something owns and will replace, if there is one. A Job's pod comes later: its deletion uses up a retry.
	// Last comes a pod whose deletion would only pass its volumes to a neighbour.
	Victim *Pod
	// Yields are the volumes that the victim has won.
	Yields []lease.Volume
}

// cost is what deleting a pod leads to, from the least bad.
type cost int

const (
	aRestart cost = iota
	aRetry
	theSameCycle
)

// Cycles finds the deadlocks among pods with more than one volume.
func Cycles(r Records, view View, quiet func(lease.Node) time.Duration) []Cycle {
	proxies := slices.DeleteFunc(slices.Clone(r.Nodes), func(n lease.Node) bool { return superseded(n, r, quiet) })
	// A pod that mounts its volumes again after a reboot is not Pending.
	waiting := map[lease.PodUID]bool{}
	for _, n := range proxies {
		for _, note := range n.Notes {
			if note.Kind == lease.NoteWaiting {
				waiting[note.Pod.UID] = true
			}
		}
	}
	var pods []Pod
	for _, pod := range view.Pods {
		if pod.Active() && (pod.Pending || waiting[pod.UID]) && pod.Node != "" && len(pod.Claims) > 1 {
			pods = append(pods, pod)
		}
	}
	slices.SortFunc(pods, func(a, b Pod) int { return cmp.Or(b.Created.Compare(a.Created), cmp.Compare(b.UID, a.UID)) })

	claims := view.ClaimsByVolume()
	won := func(pod Pod, v lease.Volume) bool {
		return v.Hold.Node == pod.Node && (v.Hold.Writer.UID == "" || v.Hold.Writer.UID == pod.UID || !pod.Writes(claims.Of(v)...))
	}
	held := make([][]lease.Volume, len(pods))
	winners := map[lease.Name][]int{}
	has, lacks := make([][]lease.Ref, len(pods)), make([][]lease.Ref, len(pods))
	for i, pod := range pods {
		for _, use := range pod.Claims {
			v, _ := r.Volume(view.Claims[pod.ClaimOf(use)])
			switch {
			case v.Hold == nil || use.Unmounted || v.Hold.Policy.Shared && use.ReadOnly:
				continue
			case won(pod, v):
				winners[v.Name()], has[i] = append(winners[v.Name()], i), append(has[i], pod.ClaimOf(use))
			case (pod.Pending || !use.DebugOnly) && keptWaiting(pod.Node, v, proxies, view):
				lacks[i] = append(lacks[i], pod.ClaimOf(use))
			default:
				continue
			}
			held[i] = append(held[i], v)
		}
	}
	waitsFor := func(i int) (others []int) {
		for _, v := range held[i] {
			if !won(pods[i], v) {
				others = append(others, winners[v.Name()]...)
			}
		}
		return others
	}

	var cycles []Cycle
	taken := map[int]bool{}
	for start := range pods {
		members := pathBack(start, start, waitsFor, map[int]bool{})
		if len(members) == 0 || slices.ContainsFunc(members, func(i int) bool { return taken[i] }) {
			continue
		}
		slices.Sort(members)
		var cycle Cycle
		var least cost
		acrossNodes := slices.ContainsFunc(members, func(i int) bool { return pods[i].Node != pods[start].Node })
		for _, i := range members {
			taken[i], cycle.Pods = true, append(cycle.Pods, pods[i])
			awaited := slices.DeleteFunc(slices.Clone(has[i]), func(claim lease.Ref) bool {
				return !slices.ContainsFunc(members, func(other int) bool { return slices.Contains(lacks[other], claim) })
			})
			price := aRestart
			if acrossNodes && oneDriver(held[i]) && inOrder(has[i], lacks[i]) && passesOn(pods[i], awaited, lacks[i], pods) {
				price = theSameCycle
			} else if pods[i].OwnerKind == "Job" {
				price = aRetry
			}
			if pods[i].OwnerKind != "" && (cycle.Victim == nil || price < least) {
				cycle.Victim, least = &pods[i], price
				cycle.Yields = slices.DeleteFunc(slices.Clone(held[i]), func(v lease.Volume) bool { return !won(pods[i], v) })
			}
		}
		cycles = append(cycles, cycle)
	}
	return cycles
}

// keptWaiting reports whether a node's pods are known to wait for a volume that another has. That a pod is Pending does not show it:
// it may have been admitted in observe mode, and be pulling its image.
func keptWaiting(node string, v lease.Volume, proxies []lease.Node, view View) (known bool) {
	// kubelet makes no call for a ReadWriteOnce volume while it is attached to another node.
	unattached := view.AttachmentOf(v).Name != "" && view.attachmentTo(v, node).Name == ""
	for _, proxy := range proxies { // A node that was reinstalled has two records. Until one falls silent, both must agree.
		if proxy.Node != node || proxy.Driver != v.Driver {
			continue
		}
		if proxy.Mode != lease.ModeEnforce || hasNote(proxy, lease.NoteTwoWriters, v.Name()) || !unattached && !hasNote(proxy, lease.NoteWaiting, v.Name()) {
			return false
		}
		known = true
	}
	return known
}

// inOrder reports whether a proxy would let a pod take the claims that it has while it lacks the others.
func inOrder(has, lacks []lease.Ref) bool {
	byName := func(a, b lease.Ref) int { return cmp.Compare(a.Name, b.Name) }
	return byName(slices.MaxFunc(has, byName), slices.MinFunc(lacks, byName)) < 0
}

// passesOn reports whether another pod of the node would take what the cycle awaits from a member, and then lack the same.
func passesOn(pod Pod, awaited, lacks []lease.Ref, waiting []Pod) bool {
	return slices.ContainsFunc(waiting, func(other Pod) bool {
		return other.UID != pod.UID && other.Node == pod.Node && other.Uses(awaited...) && other.Uses(lacks...)
	})
}

// Each driver has its own proxy, so there is no order between the volumes of two.
func oneDriver(volumes []lease.Volume) bool {
	return !slices.ContainsFunc(volumes, func(v lease.Volume) bool { return v.Driver != volumes[0].Driver })
}

// pathBack returns the vertices of a path from one to goal, or none.
func pathBack(from, goal int, next func(int) []int, seen map[int]bool) []int {
	seen[from] = true
	for _, to := range next(from) {
		if to == goal {
			return []int{from}
		}
		if !seen[to] {
			if path := pathBack(to, goal, next, seen); path != nil {
				return append(path, from)
			}
		}
	}
	return nil
}
