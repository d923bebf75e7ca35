package verdict

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/records"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// MigratedAnnotation is on an in-tree PV that a CSI driver serves.
const MigratedAnnotation = "pv.kubernetes.io/migrated-to"

// Facts are what verdicts rest on. Without Kubernetes, only Records and Silent are set.
type Facts struct {
	Records  records.Snapshot
	PVs      []*corev1.PersistentVolume
	Classes  []*storagev1.StorageClass
	CSINodes []*storagev1.CSINode
	// WindowsNodes are those that OnWindows selects, if nodes may be read.
	WindowsNodes []*corev1.Node
	Silent       func(lease.Node) bool
	// NoController means that none is known to be running, so that nothing fails over.
	NoController bool
}

// Judge is Facts, indexed so that a verdict costs the same in a cluster of any size.
type Judge struct {
	facts   Facts
	pvs     map[string]*corev1.PersistentVolume
	classes map[string]*storagev1.StorageClass
	volumes map[lease.VolumeKey]lease.Volume
	nodes   map[lease.NodeKey]lease.Node
	damaged map[lease.Name]*lease.DamagedError
	notes   map[lease.Name][]Note
	places  map[place]lease.Node
	windows map[string]*corev1.Node
	drivers map[string]coverage
}

// NewJudge indexes facts.
func NewJudge(facts Facts) *Judge {
	j := &Judge{
		facts:   facts,
		pvs:     index(facts.PVs, (*corev1.PersistentVolume).GetName),
		classes: index(facts.Classes, (*storagev1.StorageClass).GetName),
		volumes: index(facts.Records.Volumes, func(v lease.Volume) lease.VolumeKey { return v.VolumeKey }),
		nodes:   index(facts.Records.Nodes, func(n lease.Node) lease.NodeKey { return n.NodeKey }),
		damaged: index(facts.Records.Damaged, func(e *lease.DamagedError) lease.Name { return e.Name }),
		notes:   map[lease.Name][]Note{},
		places:  placeProxies(facts.Records.Nodes, facts.CSINodes, facts.Silent),
		windows: index(facts.WindowsNodes, (*corev1.Node).GetName),
	}
	j.drivers = j.coverDrivers()
	for _, n := range facts.Records.Nodes {
		// What a proxy said before it stopped or was replaced is no longer kept up.
		if n.Stopped || j.places[place{n.Node, n.Driver}].Journal != n.Journal {
			continue
		}
		for _, note := range n.Notes {
			j.notes[note.Volume] = append(j.notes[note.Volume], Note{Kind: note.Kind, Node: n.Node, Pod: note.Pod, Since: note.Since, Detail: note.Detail})
		}
	}
	for _, notes := range j.notes {
		slices.SortStableFunc(notes, func(a, b Note) int { return a.Since.Compare(b.Since) })
	}
	return j
}

func index[K comparable, V any](values []V, key func(V) K) map[K]V {
	indexed := make(map[K]V, len(values))
	for _, v := range values {
		indexed[key(v)] = v
	}
	return indexed
}

// Claim judges a claim.
func (j *Judge) Claim(claim *corev1.PersistentVolumeClaim) Claim {
	c := Claim{Ref: lease.Ref{Namespace: claim.Namespace, Name: claim.Name}, PV: claim.Spec.VolumeName, Ignored: IgnoredOn(claim)}
	pv := j.pvs[c.PV]
	switch {
	case c.PV == "":
		return c.judged(Unknown, "not bound yet")
	case pv == nil:
		return c.judged(Unknown, "its PV does not exist")
	case IsLost(claim, pv):
		return c.judged(Unknown, "lost: PV "+pv.Name+" is not bound to it")
	case pv.Annotations[MigratedAnnotation] != "" && pv.Spec.CSI == nil:
		return c.judged(Unknown, "an in-tree PV, migrated to "+pv.Annotations[MigratedAnnotation])
	case pv.Spec.CSI == nil:
		return c.judged(Unprotected, "not CSI"+sourceOf(pv))
	}
	v := j.volumes[lease.VolumeKey{Driver: pv.Spec.CSI.Driver, ID: pv.Spec.CSI.VolumeHandle}]
	v.Driver, v.ID = pv.Spec.CSI.Driver, pv.Spec.CSI.VolumeHandle
	next, err := cluster.PolicyFor(pv, claim, j.classes[pv.Spec.StorageClassName], j.defaultsFor(v))
	if err != nil {
		return j.describe(c, v, lease.Policy{}).judged(Unknown, err.Error())
	}
	c = j.describe(c, v, next)
	if v.Hold != nil && rules.IsEdited(v.Hold, next) {
		c.Pending, c.PendingUntil = &next, j.editWaitsFor(v, pv, claim)
	}
	return j.judge(c)
}

// IsLost reports whether a claim names a PV that is not its own. pv may be nil.
func IsLost(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) bool {
	if pv == nil || pv.Spec.ClaimRef == nil {
		return claim.Status.Phase == corev1.ClaimLost
	}
	ref := pv.Spec.ClaimRef
	return claim.Status.Phase == corev1.ClaimLost || ref.Namespace != claim.Namespace || ref.Name != claim.Name || ref.UID != "" && ref.UID != claim.UID
}

// Volume judges a record by itself, for want of its claim.
func (j *Judge) Volume(v lease.Volume) Claim {
	return j.judge(j.describe(Claim{Ref: v.Claim, PV: v.PV}, v, cluster.DefaultPolicy(j.defaultsFor(v), false)))
}

// HasNotes reports whether any proxy has something to say of a volume.
func (j *Judge) HasNotes(volume lease.Name) bool { return len(j.notes[volume]) > 0 }

// Damaged describes a volume record of which only the name can be trusted.
func Damaged(damage *lease.DamagedError) Claim {
	return Claim{Record: damage.Name, Damaged: true}.judged(Unknown, damage.Error())
}

func sourceOf(pv *corev1.PersistentVolume) string {
	switch {
	case pv.Spec.HostPath != nil:
		return " (hostPath)"
	case pv.Spec.Local != nil:
		return " (local)"
	case pv.Spec.NFS != nil:
		return " (nfs)"
	default:
		return ""
	}
}

// defaultsFor returns the flags of the proxy that holds v, or else of one that could.
func (j *Judge) defaultsFor(v lease.Volume) lease.Policy {
	if v.Hold != nil {
		if holder, found := j.nodes[v.HolderKey()]; found {
			return holder.Defaults
		}
	}
	if wrapped := j.drivers[v.Driver].wrapped; len(wrapped) > 0 {
		return wrapped[0].Defaults
	}
	return lease.Policy{}
}

// describe fills in what the records say. The policy applies if the volume is free.
func (j *Judge) describe(c Claim, v lease.Volume, policy lease.Policy) Claim {
	c.Driver, c.VolumeID, c.Record = v.Driver, v.ID, v.Name()
	c.LastRelease, c.Notes, c.Damaged = v.LastRelease, j.notes[c.Record], j.damaged[c.Record] != nil
	if hold := v.Hold; hold != nil {
		policy = hold.Policy
		c.Holder = &Holder{
			Node: hold.Node, Pod: hold.Writer, Others: hold.Others, Token: v.Token, Since: hold.Since, Proxy: j.stateOf(j.nodes[v.HolderKey()]),
			Seal: hold.Seal, SealDeclined: hold.SealDeclined, Stays: j.nodes[v.HolderKey()].Stays[c.Record],
		}
		if c.Holder.Stays == lease.ObstacleNoConsent {
			c.MissingConsent = rules.MissingConsent(j.nodes[v.HolderKey()], func(key lease.NodeKey) lease.Node { return j.nodes[key] })
		}
		successor := j.ProxyRecord(hold.Node, v.Driver)
		c.Holder.Replaced = c.Holder.Proxy != Live && j.stateOf(successor) == Live
	}
	var obstacle lease.Obstacle
	if j.facts.NoController && policy.Failover != lease.FailoverManual && policy.Failover != "" {
		obstacle = lease.ObstacleNoController
	} else if policy.Failover == lease.FailoverAuto {
		obstacle = j.obstacleToAuto(v)
	} else if policy.Failover == lease.FailoverDetach && !v.Detaching() {
		obstacle = j.obstacleIn(j.facts.Records.Cluster.Detach, v.Driver)
	}
	if obstacle != "" {
		policy.Failover, policy.WhyManual = lease.FailoverManual, obstacle
	}
	c.Policy = policy
	return c
}

// obstacleIn takes the controller's findings on one way to fail over.
func (j *Judge) obstacleIn(findings map[string]lease.Obstacle, driver string) lease.Obstacle {
	switch finding, examined := findings[driver]; {
	case j.facts.Records.Cluster.Maintenance != nil:
		return lease.ObstacleMaintenance
	case !examined:
		return lease.ObstacleNoController
	default:
		return finding
	}
}

func (j *Judge) obstacleToAuto(v lease.Volume) lease.Obstacle {
	ofDriver := j.obstacleIn(j.facts.Records.Cluster.Failover, v.Driver)
	if v.Hold != nil {
		holder := j.nodes[v.HolderKey()]
		if holder.Promise != nil {
			return ""
		}
		return cmp.Or(holder.NoPromise, ofDriver)
	}
	wrapped := j.drivers[v.Driver].wrapped
	if len(wrapped) > 0 && !slices.ContainsFunc(wrapped, func(n lease.Node) bool { return n.NoPromise == "" }) {
		return wrapped[0].NoPromise
	}
	return ofDriver
}

func (j *Judge) judge(c Claim) Claim {
	driver := j.drivers[c.Driver]
	switch {
	case c.Damaged:
		return c.judged(Unknown, j.damaged[c.Record].Error())
	case len(driver.wrapped) == 0:
		return c.judged(Unprotected, fmt.Sprintf("driver %s is not wrapped", c.Driver))
	case c.Policy.Scope == lease.ScopeOff && c.Policy.Shared:
		return c.judged(Unprotected, "shared between nodes, and "+fencing.ScopeAnnotation+" is off")
	case c.Policy.Scope == lease.ScopeOff:
		return c.judged(Unprotected, fencing.ScopeAnnotation+" is off")
	case len(driver.unwrapped) > 0:
		return c.judged(Unprotected, "not wrapped on "+Some("node", driver.unwrapped))
	case len(driver.windows) > 0 && j.isForWindows(c.Subject().VolumeKey, j.pvs[c.PV]):
		return c.judged(Unprotected, "used on Windows, where csi-fence does not run")
	case len(driver.observing) > 0 && j.facts.Records.Cluster.ModeFor(c.Driver) == lease.ModeObserve:
		return c.judged(Observing, "its driver is in observe mode, as an override set by csi-fence mode")
	case len(driver.observing) == len(driver.wrapped):
		return c.judged(Observing, "its driver is in observe mode")
	case len(driver.observing) > 0:
		return c.judged(Observing, "in observe mode on "+Some("node", driver.observing))
	case len(c.NotesOf(lease.NoteTwoWriters)) > 0:
		return c.judged(Unprotected, "two writers")
	case len(driver.windows) > 0:
		return c.judged(Protected, "except on "+Some("Windows node", driver.windows))
	default:
		return c.judged(Protected, "")
	}
}
