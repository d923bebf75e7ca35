// Package verdict judges claims and nodes from records and Kubernetes objects. It has no clock and does no I/O.
package verdict

import (
	"strings"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// Verdict is whether csi-fence keeps a second writer off a volume.
type Verdict string

// The verdicts.
const (
	Protected   Verdict = "protected"
	Observing   Verdict = "observing"
	Unprotected Verdict = "unprotected"
	Unknown     Verdict = "unknown"
)

// Claim is all that is known of one claim, or of a volume that has none.
type Claim struct {
	lease.Ref
	PV       string     `json:"pv,omitempty"`
	Driver   string     `json:"driver,omitempty"`
	VolumeID string     `json:"volumeID,omitempty"`
	Record   lease.Name `json:"record,omitempty"`

	Verdict Verdict `json:"verdict"`
	// Why explains the verdict. For a protected claim it is an exception, if there is one.
	Why string `json:"why,omitempty"`
	// Damaged means that the record cannot be read, so a nil Holder does not mean free.
	Damaged bool `json:"damaged,omitempty"`
	// Deleted is set only by a watch, in the last thing that it says of a claim.
	Deleted bool `json:"deleted,omitempty"`

	Holder *Holder `json:"holder,omitempty"`
	// Policy is the one in effect: its failover is manual wherever auto or detach cannot be given.
	Policy lease.Policy `json:"policy,omitzero"`
	// Pending is an edited policy that is not in effect yet, and PendingUntil what it waits for.
	Pending      *lease.Policy `json:"pending,omitempty"`
	PendingUntil string        `json:"pendingUntil,omitempty"`
	// Ignored says which annotation of the claim has no effect.
	Ignored     string         `json:"ignored,omitempty"`
	LastRelease *lease.Release `json:"lastRelease,omitempty"`
	Notes       []Note         `json:"notes,omitempty"`
	// MissingConsent names the witnesses that the volume waits for, while its holder Stays for want of consent.
	MissingConsent []string `json:"missingConsent,omitempty"`
}

// Holder is who has a volume.
type Holder struct {
	Node string `json:"node"`
	// Pod is empty under lease.ScopeNode, and while no pod writes.
	Pod lease.Pod `json:"pod,omitzero"`
	// Others are the other pods that have the volume mounted there: readers, and writers that share the node's token.
	Others *lease.Users `json:"others,omitempty"`
	Token  lease.Token  `json:"token"`
	Since  time.Time    `json:"since"`
	Proxy  ProxyState   `json:"proxy"`
	// Seal is set once the holder's proxy was asked to seal the volume.
	Seal *lease.Grounds `json:"seal,omitempty"`
	// SealDeclined is why the proxy turned the last such request down.
	SealDeclined lease.Obstacle `json:"sealDeclined,omitempty"`
	// Stays is the controller's reason why the volume has not left its silent node, although its policy would move it.
	Stays lease.Obstacle `json:"stays,omitempty"`
	// Replaced means that the node has a live proxy with another journal, as after a reinstall. That one cannot release this hold.
	Replaced bool `json:"replaced,omitempty"`
}

// Note is what the proxy of one node reports about a volume.
type Note struct {
	Kind   lease.NoteKind `json:"kind"`
	Node   string         `json:"node"`
	Pod    lease.Pod      `json:"pod,omitzero"`
	Since  time.Time      `json:"since"`
	Detail string         `json:"detail,omitempty"`
}

// Subject returns the volume, with the names that are known for it.
func (c Claim) Subject() lease.Subject {
	return lease.Subject{VolumeKey: lease.VolumeKey{Driver: c.Driver, ID: c.VolumeID}, PV: c.PV, Claim: c.Ref}
}

// NotesOf returns the notes of one kind, oldest first.
func (c Claim) NotesOf(kind lease.NoteKind) []Note {
	var notes []Note
	for _, note := range c.Notes {
		if note.Kind == kind {
			notes = append(notes, note)
		}
	}
	return notes
}

// Blocks reports whether the hold keeps a pod from this use of the volume, where its proxy enforces.
func (c Claim) Blocks(pod rules.Pod, use rules.ClaimUse) bool {
	switch h := c.Holder; {
	case h == nil, c.Policy.Shared && use.ReadOnly:
		return false
	case h.Node != pod.Node, h.Replaced:
		return true
	default:
		return !use.ReadOnly && h.Pod.UID != "" && h.Pod.UID != pod.UID
	}
}

// WhyItStays returns the end of a sentence on why the volume has not failed over, or "".
func (c Claim) WhyItStays() string {
	switch {
	case c.Holder == nil || c.Holder.Stays == "":
		return ""
	case len(c.MissingConsent) > 0:
		return c.Holder.Stays.String() + " (no consent from " + strings.Join(c.MissingConsent, ", ") + ")"
	default:
		return c.Holder.Stays.String()
	}
}

func (c Claim) judged(verdict Verdict, why string) Claim {
	c.Verdict, c.Why = verdict, why
	return c
}

// Detaching reports whether the controller has begun to cut the holder off from the storage.
func (h Holder) Detaching() bool { return h.Seal != nil && h.Seal.Evidence == lease.EvidenceDetached }

// Users returns every pod that is known to have the volume mounted.
func (h Holder) Users() lease.Users { return lease.Hold{Writer: h.Pod, Others: h.Others}.Users() }

func (h Holder) String() string { return rules.OnNode(h.Users(), h.Node) }
