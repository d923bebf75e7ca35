package volume

import (
	"errors"
	"fmt"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// storeError is a store that did not answer, or said no. A write may have landed all the same.
type storeError struct{ cause error }

func (e storeError) Error() string { return "the store cannot be used: " + e.cause.Error() }

type damagedJournal struct{ cause error }

func (e damagedJournal) Error() string {
	if errors.Is(e.cause, lease.ErrNewerFormat) {
		return e.cause.Error()
	}
	return e.cause.Error() + ". Restore that file, or move it away: the proxy then adopts the volume's mounts again"
}

func isDamage(err error) bool {
	_, record := errors.AsType[*lease.DamagedError](err)
	_, policy := errors.AsType[*cluster.PolicyError](err)
	_, journal := errors.AsType[damagedJournal](err)
	return record || policy || journal
}

func (m *step) refuse(c *call, refusal *fencing.Refusal) {
	m.emit(Count{Metric: Refusals, Label: string(refusal.Reason)})
	m.addWaiter(c, refusal)
	m.answer(c, refusal)
}

// undecided is the refusal for a call that could not be decided.
func (c *call) undecided(err error) *fencing.Refusal {
	subject := lease.Subject{VolumeKey: c.Key, PV: c.PV}
	if isDamage(err) {
		return fencing.Refuse(fencing.Damaged, "volume %s is blocked: %v.", subject, err)
	}
	return fencing.Refuse(fencing.Unavailable, "volume %s has to wait: %v. Running writers keep running, and kubelet tries again.", subject, err)
}

// explain puts a refusal that the rules made into words.
func (m *step) explain(c *call, refuse rules.Refuse) *fencing.Refusal {
	switch {
	case refuse.KeptOpen:
		return fencing.Refuse(refuse.Reason, "%s", rules.KeptOpenMessage(*m.entry(), m.node.Node, m.examine.openers))
	case refuse.Reason == fencing.Sealed:
		return m.sealedRefusal()
	case refuse.Reason == fencing.Unavailable:
		return c.undecided(fmt.Errorf("its failover is auto, and node %s has no acknowledged heartbeat", m.node.Node))
	default:
		// The holder is on this node, so the journal knows as much as the record.
		return m.heldRefusal(c, refuse.Reason, rules.LocalHolder(*m.entry(), refuse.Holder, m.node.Self))
	}
}

func (m *step) heldRefusal(c *call, reason fencing.Reason, holder lease.Volume) *fencing.Refusal {
	first := append(m.podsBehind(c), rules.Pod{})[0]
	return fencing.Refuse(reason, "%s", rules.HeldMessage(m.entry().Subject, holder, first, m.node.Self))
}

func (m *step) sealedRefusal() *fencing.Refusal {
	return fencing.Refuse(fencing.Sealed, "%s", rules.SealedMessage(*m.entry(), m.node.Node))
}

// RefuseExpansion returns nil unless the volume is sealed. Growing a filesystem writes to it from outside any pod.
func (s *State) RefuseExpansion(node Node) *fencing.Refusal {
	if node.Observing || !rules.IsSealed(*s.entry(), node.Self) {
		return nil
	}
	return (&step{State: *s, node: node}).sealedRefusal()
}
