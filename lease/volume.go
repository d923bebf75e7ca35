package lease

import (
	"strconv"
	"strings"
	"time"
)

// Token is a fencing token. Each new holder of a volume gets a higher one.
type Token int64

// Next returns the token after t. Taking the clock as a floor lets tokens outgrow a record that was collected or restored.
func (t Token) Next(now time.Time) Token { return max(t+1, Token(now.UnixMilli())) }

func (t Token) String() string { return strconv.FormatInt(int64(t), 10) }

// JournalID identifies one proxy's state directory. A node's name can be reused; this cannot.
type JournalID string

// Epoch counts how often a node has come back from being fenced.
type Epoch int64

// PodUID is a pod's UID, as kubelet's paths spell it.
type PodUID string

// Ref names an object in a namespace.
type Ref struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
}

func (r Ref) String() string {
	if r.Name == "" {
		return ""
	}
	return r.Namespace + "/" + r.Name
}

// Pod is a pod. Only its UID decides anything; its name may be unknown.
type Pod struct {
	Ref
	UID PodUID `json:"uid,omitempty"`
}

func (p Pod) String() string {
	if p.Name == "" {
		return string(p.UID)
	}
	return p.Ref.String()
}

// VolumeKey identifies a volume as CSI does.
type VolumeKey struct {
	Driver string `json:"driver"`
	ID     string `json:"id"`
}

// Name returns the name of the volume's record.
func (k VolumeKey) Name() Name { return hashedName(KindVolume, k.Driver, k.ID) }

// Subject is a volume with the names that Kubernetes has for it, where they are known.
type Subject struct {
	VolumeKey
	PV    string `json:"pv,omitempty"`
	Claim Ref    `json:"claim,omitzero"`
	// ClaimUID addresses Events to the claim.
	ClaimUID string `json:"claimUID,omitempty"`
}

// String returns the name that a person would know the volume by, safe to print.
func (s Subject) String() string {
	switch {
	case s.Claim.Name != "":
		return s.Claim.String()
	case strings.ContainsFunc(s.PV, func(r rune) bool { return r == ' ' || !strconv.IsPrint(r) }):
		return strconv.Quote(s.PV)
	case s.PV != "":
		return s.PV
	default:
		return strconv.Quote(s.ID)
	}
}

// Volume is the record of one volume. It is written when the holder changes, and never renewed.
type Volume struct {
	Revision Revision `json:"-"`
	Subject
	// Sequence makes each write differ from the last, so that it cancels every write still in flight.
	Sequence int64 `json:"sequence"`
	// Token is the highest that was handed out. It stays when the volume is freed.
	Token Token `json:"token"`
	// Hold is nil while the volume is free.
	Hold        *Hold    `json:"hold,omitempty"`
	LastRelease *Release `json:"lastRelease,omitempty"`
	History     *History `json:"history,omitempty"`
}

// Hold is one node's exclusive right to mount a volume.
type Hold struct {
	Node    string    `json:"node"`
	Journal JournalID `json:"journal"`
	Epoch   Epoch     `json:"epoch"`
	// Since is when the current token was handed out.
	Since  time.Time `json:"since"`
	Policy Policy    `json:"policy"`
	// Writer has the writer token. It is empty under ScopeNode, and while no pod writes.
	Writer Pod `json:"writer,omitzero"`
	// Others is nil if no other pod has the volume mounted, and in the records of an older proxy.
	Others *Users `json:"others,omitempty"`
	// Seal asks the holder's proxy to seal the volume and release it. With EvidenceDetached, the controller is also detaching it.
	Seal *Grounds `json:"seal,omitempty"`
	// SealDeclined says why the proxy has turned down an operator's request to seal, and left the writers running.
	SealDeclined Obstacle `json:"sealDeclined,omitempty"`
}

// Evidence is why it was safe to move a token.
type Evidence string

// The kinds of evidence.
const (
	EvidenceUnmounted     Evidence = "unmounted"
	EvidenceSealed        Evidence = "sealed"
	EvidencePromiseRanOut Evidence = "promise-ran-out"
	EvidenceDeclaredDead  Evidence = "declared-dead"
	EvidenceNodeDeleted   Evidence = "node-deleted"
	EvidenceOperator      Evidence = "operator"
	EvidenceDetached      Evidence = "detached"
	// EvidenceScopeOff ends the hold of a volume that stays mounted, and is no longer to be fenced.
	EvidenceScopeOff Evidence = "scope-off"
)

// Grounds are evidence with its particulars.
type Grounds struct {
	Evidence Evidence `json:"evidence"`
	Reason   string   `json:"reason,omitempty"`
	// By is the operator, where there was one.
	By string `json:"by,omitempty"`
}

// Release is the end of one token.
type Release struct {
	Grounds
	Token   Token     `json:"token"`
	Node    string    `json:"node"`
	Journal JournalID `json:"journal"`
	Writer  Pod       `json:"writer,omitzero"`
	Others  *Users    `json:"others,omitempty"`
	// Shared is that of the policy under which the token was held.
	Shared bool `json:"shared,omitempty"`
	// Since is when the token was handed out. An older csi-fence leaves it out.
	Since time.Time `json:"since,omitzero"`
	At    time.Time `json:"at"`
}

// HeldBy reports whether the proxy with this journal has the hold.
func (v Volume) HeldBy(journal JournalID) bool { return v.Hold != nil && v.Hold.Journal == journal }

// Detaching reports whether the controller has begun to cut the holder off from the storage.
func (v Volume) Detaching() bool {
	return v.Hold != nil && v.Hold.Seal != nil && v.Hold.Seal.Evidence == EvidenceDetached
}

// Released returns the held volume v, freed on these grounds.
func (v Volume) Released(grounds Grounds, now time.Time) Volume {
	v.History = v.History.with(v.LastRelease)
	v.LastRelease = &Release{
		Grounds: grounds, Token: v.Token, Node: v.Hold.Node, Journal: v.Hold.Journal, Writer: v.Hold.Writer, Others: v.Hold.Others,
		Shared: v.Hold.Policy.Shared, Since: v.Hold.Since, At: now.UTC(),
	}
	v.Hold = nil
	v.Sequence++
	return v
}

// AskedToSeal returns the held volume v, with a request that its holder seal and release it.
// A detach is such a request already, and goes on.
func (v Volume) AskedToSeal(grounds Grounds) Volume {
	hold := *v.Hold
	if v.Detaching() {
		grounds = *hold.Seal
	}
	hold.Seal, hold.SealDeclined = &grounds, ""
	v.Hold = &hold
	v.Sequence++
	return v
}

// SealWithdrawn returns the held volume v, with no request to seal it.
func (v Volume) SealWithdrawn() Volume {
	hold := *v.Hold
	hold.Seal = nil
	v.Hold = &hold
	v.Sequence++
	return v
}

func (v Volume) outline() Record {
	r := Record{Name: v.Name(), Revision: v.Revision, Fields: map[string]string{
		"token": v.Token.String(), "driver": v.Driver, "pv": v.PV, "claim": v.Claim.String(),
	}}
	if v.Hold != nil {
		r.Holder, r.Journal = v.Hold.Node, v.Hold.Journal
		if writer := v.Hold.Writer; writer.UID != "" {
			r.Holder += "/" + string(writer.UID)
			r.Fields["pod"] = writer.Ref.String()
		}
	}
	return r
}
