package rules

import (
	"cmp"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// These rules choose among pods that could all have a volume safely. They can only delay a mount, and never admit one.
//
// Two of them keep pods with several volumes from each winning one. Between nodes, a pod's claims are taken in the order of
// their names. On one node, a pod gets no volume while another pod that has yet to start has one that it needs.

// TurnStatus is what the node's other volumes need to know of one.
type TurnStatus struct {
	// Asked means that kubelet wants a mount that it has not got, and Elsewhere that another node has the volume.
	Asked, Elsewhere bool
	// Yielding means that the node is giving the volume up.
	Yielding bool
	// Granting is the pod that is about to get a writable mount.
	Granting lease.PodUID
}

// Queue is what a node knows of the pods that want one volume.
type Queue struct {
	Claim lease.Ref
	// Pods and Volumes are all of the node's.
	Pods    []Pod
	Volumes map[lease.Name]*VolumeStatus
	// Next is the controller's list of that name.
	Next map[lease.Name]string
	// IsNext means that the list names this node for this volume.
	IsNext bool
	// Expected are claims of the same driver, for which kubelet is about to call.
	Expected []lease.Ref
}

// others calls visit for each of the pod's other claims. The status is nil for one that the node does not know.
func (q Queue) others(pod Pod, visit func(ClaimUse, lease.Name, *VolumeStatus)) {
	for _, use := range pod.Claims {
		if pod.ClaimOf(use) == q.Claim {
			continue
		}
		var found lease.Name
		for name, status := range q.Volumes {
			if status.Entry != nil && status.Entry.Claim == pod.ClaimOf(use) {
				found = max(found, name)
			}
		}
		if status := q.Volumes[found]; status == nil || status.Entry.Policy.Scope == "" || gates(status.Entry.Policy, Mount{Pod: pod.Pod, ReadOnly: use.ReadOnly}) {
			visit(use, found, status)
		}
	}
}

// keptFor reports whether the node holds the volume, and will until the pod has it. Another pod's target may end at any moment.
func (s *VolumeStatus) keptFor(pod Pod) bool {
	return s != nil && s.Entry.Holds() && !s.Turn.Yielding && slices.ContainsFunc(s.Entry.Gated(), func(m Mount) bool {
		return (m.IsStaging() || m.Pod.UID == pod.UID) && m.State != Unmounting && m.State != Unmounted
	})
}

func (s *VolumeStatus) publishedFor(pod Pod) bool {
	return s != nil && (s.Turn.Granting == pod.UID || slices.ContainsFunc(s.Entry.Mounts, func(m Mount) bool { return m.Pod.UID == pod.UID }))
}

func (s *VolumeStatus) writers() []lease.Pod {
	if s == nil {
		return nil
	} else if s.Turn.Granting != "" {
		return append(s.Entry.Writers(), lease.Pod{UID: s.Turn.Granting})
	}
	return s.Entry.Writers()
}

// Lacks returns a claim that the node has to hold before the pod gets this one, or none. elsewhere is whether another node has it.
func (q Queue) Lacks(pod Pod) (claim lease.Ref, elsewhere bool) {
	q.others(pod, func(use ClaimUse, _ lease.Name, status *VolumeStatus) {
		coming := status != nil && (status.Turn.Asked || status.Turn.Yielding) || slices.Contains(q.Expected, pod.ClaimOf(use))
		if use.Name < q.Claim.Name && coming && !status.keptFor(pod) && !elsewhere {
			claim, elsewhere = pod.ClaimOf(use), status != nil && status.Turn.Elsewhere
		}
	})
	return claim, elsewhere
}

// Rival returns a pod of this node that has yet to start, and has another claim that this pod needs.
func (q Queue) Rival(pod Pod) (rival lease.Pod, claim lease.Ref) {
	q.others(pod, func(use ClaimUse, _ lease.Name, status *VolumeStatus) {
		for _, writer := range status.writers() {
			other, _ := FindPod(q.Pods, writer.UID)
			if !use.ReadOnly && status.Entry.Policy.Scope == lease.ScopePod && other.UID != pod.UID && other.Pending && other.Active() {
				rival, claim = other.Pod, pod.ClaimOf(use)
			}
		}
	})
	return rival, claim
}

// HasWon reports whether the pod has another volume that others wait for. Nobody gains if it is held back then.
// With orItsNode, it is enough that its node holds one that comes earlier. If the node is next, it may have the turn of a pod that waits for that one.
func (q Queue) HasWon(pod Pod, orItsNode bool) (won bool) {
	q.others(pod, func(use ClaimUse, name lease.Name, status *VolumeStatus) {
		wanted := q.Next[name] != "" || slices.ContainsFunc(q.Pods, func(other Pod) bool {
			return other.UID != pod.UID && other.Active() && other.Writes(pod.ClaimOf(use))
		})
		hasEarlier := orItsNode && use.Name < q.Claim.Name && status.keptFor(pod)
		won = won || wanted && status.publishedFor(pod) || (wanted || q.IsNext) && hasEarlier
	})
	return won
}

// sameBatch is the resolution of a pod's creation time.
const sameBatch = time.Second

// Ahead returns the node's waiting writers that came before the pod, the first one first.
func (q Queue) Ahead(pod Pod) []Pod {
	ahead := slices.DeleteFunc(slices.Clone(q.Pods), func(other Pod) bool {
		return !other.waitsToWrite(q.Claim) || pod.Created.Sub(other.Created) <= sameBatch
	})
	slices.SortFunc(ahead, func(a, b Pod) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.UID, b.UID)) })
	return ahead
}

func (p Pod) waitsToWrite(claims ...lease.Ref) bool {
	return p.Pending && p.Active() && p.Writes(claims...)
}

// ShouldYield decides whether to unstage a volume that no pod has mounted. kubelet would not, while a pod of its node waits for it.
// othersTurn means that this node has had its turn, and another's writer is next.
func (q Queue) ShouldYield(othersTurn bool) bool {
	waiting := slices.DeleteFunc(slices.Clone(q.Pods), func(pod Pod) bool { return !pod.Active() || !pod.Uses(q.Claim) })
	canUse := func(pod Pod) bool { _, elsewhere := q.Lacks(pod); return !elsewhere }
	hasWon := func(pod Pod) bool { return q.HasWon(pod, false) }
	return len(waiting) > 0 && (!slices.ContainsFunc(waiting, canUse) || othersTurn && !slices.ContainsFunc(waiting, hasWon))
}

// NextWriters returns, for each volume that a writer waits for on another node than the holder's, the node of the writer that came first.
// It goes by the API server's creation times, so by one clock. live reports whether a proxy could take the volume.
func NextWriters(r Records, view View, live func(lease.Node) bool) map[lease.Name]string {
	asking := map[lease.Name][]string{}
	for _, n := range r.Nodes {
		for _, note := range n.Notes {
			if note.Kind == lease.NoteWaiting && !slices.Contains(asking[note.Volume], n.Node) && live(n) {
				asking[note.Volume] = append(asking[note.Volume], n.Node)
			}
		}
	}
	first, contested := map[lease.Name]Pod{}, map[lease.Name]bool{}
	for _, pod := range view.Pods {
		for _, use := range pod.Claims {
			name := view.Claims[pod.ClaimOf(use)]
			if len(asking[name]) == 0 || !pod.waitsToWrite(pod.ClaimOf(use)) || view.Nodes[pod.Node].KubeletSilent {
				continue
			}
			v, _ := r.Volume(name)
			atHolder := func(p Pod) bool { return v.Hold != nil && v.Hold.Node == p.Node }
			// kubelet calls for one of a node's pods at a time, so its proxy may not have reported them all.
			if atHolder(pod) && hasPod(UsersOf(v.Hold), pod.Pod) || !atHolder(pod) && !slices.Contains(asking[name], pod.Node) {
				continue
			}
			// A node that the pod waits for must not leave this volume for it. If a pod there waits for both, that one gets the turn.
			pod := pod
			rivals := slices.DeleteFunc(slices.Clone(asking[name]), func(node string) bool { return v.Hold != nil && v.Hold.Node == node })
			if earlier, node := heldBefore(r, view, pod, use, rivals); node != "" {
				if !slices.ContainsFunc(view.Pods, func(p Pod) bool {
					return p.Node == node && p.Pending && p.Active() && p.Uses(earlier) && p.Uses(pod.ClaimOf(use))
				}) {
					continue
				}
				pod.Node = node
			}
			contested[name] = contested[name] || !atHolder(pod)
			// Among pods of one age, the volume need not move.
			last, found := first[name]
			if order := pod.Created.Compare(last.Created); !found || order < 0 || order == 0 && !atHolder(last) && (atHolder(pod) || pod.Node < last.Node) {
				first[name] = pod
			}
		}
	}
	next := map[lease.Name]string{}
	for _, v := range r.Volumes {
		if len(contested) > 0 && len(next) < mostHints && contested[v.Name()] {
			next[v.Name()] = first[v.Name()].Node
		}
	}
	return next
}

// heldBefore returns a claim that the pod has to get before this one, and that another of the nodes holds.
func heldBefore(r Records, view View, pod Pod, use ClaimUse, nodes []string) (claim lease.Ref, node string) {
	for _, earlier := range pod.Claims {
		v, _ := r.Volume(view.Claims[pod.ClaimOf(earlier)])
		if earlier.Name < use.Name && v.Hold != nil && v.Hold.Node != pod.Node && slices.Contains(nodes, v.Hold.Node) &&
			gates(v.Hold.Policy, Mount{Pod: pod.Pod, ReadOnly: earlier.ReadOnly}) {
			return pod.ClaimOf(earlier), v.Hold.Node
		}
	}
	return lease.Ref{}, ""
}
