package rules

import "github.com/csi-fence/csi-fence/lease"

// PromiseState is what a node has promised, as its journal keeps it.
type PromiseState struct {
	// Terms are nil while the store can have no promise of this node's.
	Terms *lease.Promise `json:"terms,omitempty"`
	// Deadline is when the auto volumes are sealed, on the clock of boot Boot.
	Deadline Instant     `json:"deadline,omitempty"`
	Boot     string      `json:"boot,omitempty"`
	Epoch    lease.Epoch `json:"epoch"`
	// Witnesses is nil unless the last acknowledged heartbeat named some.
	Witnesses *Witnesses `json:"witnesses,omitempty"`
	// Mode is the cluster's override as last saved, for a start while the store is away.
	Mode lease.Mode `json:"mode,omitempty"`
}

func (s PromiseState) equal(other PromiseState) bool { return s == other }

// Overdue reports whether the node must keep its promise now.
func (s PromiseState) Overdue(now Instant) bool { return s.Terms != nil && now >= s.Deadline }

// OnBoot carries the promise over to this boot. A deadline on another boot's clock has passed.
func (s PromiseState) OnBoot(boot string) PromiseState {
	if s.Boot != boot {
		s.Boot, s.Deadline = boot, 0
	}
	return s
}

// InPod carries the witnesses over to this run of the proxy, if the last one was in the same pod.
func (s PromiseState) InPod(pod lease.PodUID) PromiseState {
	if s.Witnesses != nil && (pod == "" || s.Witnesses.Pod != pod) {
		s.Witnesses = nil
	}
	return s
}

// Sending is what to journal before a heartbeat leaves. One that is never acknowledged may still land,
// so it can make a promise, and can neither extend nor withdraw one.
func (s PromiseState) Sending(promise *lease.Promise, sent Instant) PromiseState {
	if promise != nil && s.Terms == nil {
		s.Terms, s.Deadline = promise, sent.Add(promise.SelfFenceAfter)
	}
	return s
}

// Acknowledged is the state once the store has the heartbeat. Time counts from when it was sent,
// because the controller may have begun to count at any moment after that.
// It has also cancelled every earlier heartbeat, and with those any change of witnesses that it does not name.
func (s PromiseState) Acknowledged(heartbeat lease.Node, sent Instant, pod lease.PodUID) PromiseState {
	s.Terms, s.Deadline, s.Epoch, s.Witnesses = heartbeat.Terms(), 0, heartbeat.Epoch, nil
	if heartbeat.Witnessed != nil {
		s.Witnesses = &Witnesses{Pod: pod, Beat: heartbeat.Beat, Named: heartbeat.Witnessed.Witnesses}
	}
	if s.Terms != nil {
		s.Deadline = sent.Add(s.Terms.SelfFenceAfter)
	}
	return s
}

// NextEpoch is the epoch of a heartbeat that follows stored. A record that is gone may have been fenced.
func (s PromiseState) NextEpoch(stored lease.Node) lease.Epoch {
	epoch := max(s.Epoch, stored.Epoch)
	if stored.Fenced || stored.Revision == "" {
		epoch++
	}
	return epoch
}

// VolumeStatus is what the promise and the heartbeat need to know of one volume.
type VolumeStatus struct {
	VolumeFlags
	Entry *Entry
	Notes []lease.Note
	Turn  TurnStatus
}

// VolumeFlags are the facts of a volume that the promise must hear of at once.
type VolumeFlags struct {
	// Promised means that the promise covers it, and SealConfirmed that it is sealed and writes nothing more.
	Promised, SealConfirmed bool
	// NeedsShutDown is an auto volume that is sealed, and would still write if it were unmounted.
	NeedsShutDown bool
	// Damaged means that its journal entry cannot be read. Lost puts it on the node's list of lost volumes.
	Damaged, Lost bool
}

// Ability is what a node knows of itself when it considers a promise.
type Ability struct {
	Watchdog, CanSeal, JournalSound, Observing, Stopping bool
}

// ObstacleToPromise returns why the node must not promise, or "".
func ObstacleToPromise(node Ability, driver string, cluster lease.Cluster) lease.Obstacle {
	finding, examined := cluster.Failover[driver]
	switch {
	case node.Stopping:
		return lease.ObstacleStopping
	case !node.Watchdog:
		return lease.ObstacleNoWatchdog
	case !node.CanSeal:
		return lease.ObstacleNoCgroupKill
	case !node.JournalSound:
		return lease.ObstacleJournal
	case node.Observing:
		return lease.ObstacleUnwrapped
	case cluster.Maintenance != nil:
		return lease.ObstacleMaintenance
	case !examined:
		return lease.ObstacleNoController
	default:
		return finding
	}
}
