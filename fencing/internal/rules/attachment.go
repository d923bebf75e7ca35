package rules

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/csi-fence/csi-fence/lease"
)

// Attachment is a VolumeAttachment. The zero value is one that does not exist.
type Attachment struct {
	Name, UID, Version, Driver, Node, PV string
	Attached, Deleting                   bool
	// Managed is external-attacher's finalizer. It sets none for a driver that has no ControllerUnpublishVolume.
	Managed bool
	// Kept is csi-fence's finalizer, which keeps the object until its detach has been seen.
	Kept bool
	// Failing means that the last attempt to detach ended in an error.
	Failing bool
}

// attachmentName is the name that kubelet and the attach-detach controller derive for a volume and a node.
func attachmentName(v lease.Volume, node string) string {
	return fmt.Sprintf("csi-%x", sha256.Sum256([]byte(v.ID+v.Driver+node)))
}

// AttachmentOf returns the attachment of a held volume to its holder's node.
func (view View) AttachmentOf(v lease.Volume) Attachment { return view.attachmentTo(v, v.Hold.Node) }

// attachmentTo returns one with no name if the volume has no attachment to the node.
func (view View) attachmentTo(v lease.Volume, node string) Attachment {
	name := attachmentName(v, node)
	if i := slices.IndexFunc(view.Attachments, func(a Attachment) bool { return a.Name == name }); i >= 0 {
		return view.Attachments[i]
	}
	return Attachment{}
}

// allAttachmentsTo returns the volume's attachments to a node, under any of its PVs.
func (view View) allAttachmentsTo(v lease.Volume, node string) (all []Attachment) {
	for _, a := range view.Attachments {
		if a.Node == node && (a.PV == v.PV || view.PVs[a.PV] == v.Name()) {
			all = append(all, a)
		}
	}
	return all
}

// CanBeKept reports whether the finalizer can be added. It must see the volume attached, or "not attached" would prove nothing later.
func (a Attachment) CanBeKept() bool { return !a.Kept && a.Attached && a.Managed && !a.Deleting }

// Detached reports whether the driver has cut the node off. external-attacher removes its finalizer and then says "not attached".
// An attachment that has vanished proves nothing: a finalizer removed by hand looks the same.
func (a Attachment) Detached() bool { return a.Kept && a.Deleting && !a.Managed && !a.Attached }

// Bar keeps a volume from being attached to a node again while its old mount may be there. That mount would start to write.
// The Node carries its bars, and the chart's admission policy refuses the attachments that they name.
type Bar struct {
	Attachment string     `json:"attachment"`
	Volume     lease.Name `json:"volume"`
	// Sequence is that of the marked record. So a controller that lifts an old bar late cannot lift a new one.
	Sequence int64         `json:"sequence"`
	Proxy    lease.NodeKey `json:"proxy"`
}

// BarFor returns the bar of a volume that is being detached.
func BarFor(v lease.Volume) Bar {
	return Bar{Attachment: attachmentName(v, v.Hold.Node), Volume: v.Name(), Sequence: v.Sequence, Proxy: v.HolderKey()}
}

// Barred reports whether a volume that is being detached has its bar. Nothing is attached to a node that has no Node.
func (view View) Barred(v lease.Volume) bool {
	node, exists := view.Nodes[v.Hold.Node]
	return !exists || slices.Contains(node.Bars, BarFor(v))
}

// MissingBars returns those that a proxy's node should have. A Node that was deleted and has come back has lost the ones of finished detaches.
func MissingBars(n lease.Node, r Records, view View) (bars []Bar) {
	for _, v := range r.HeldBy(n.NodeKey) {
		if v.Detaching() && !view.Barred(v) {
			bars = append(bars, BarFor(v))
		}
	}
	node, exists := view.Nodes[n.Node]
	for _, name := range n.Lost {
		v, _ := r.Volume(name)
		last := v.LastRelease
		if exists && last != nil && last.Evidence == lease.EvidenceDetached && last.Journal == n.Journal && !v.HeldBy(n.Journal) &&
			!slices.ContainsFunc(node.Bars, func(bar Bar) bool { return bar.Volume == name && bar.Proxy == n.NodeKey }) {
			bars = append(bars, Bar{Attachment: attachmentName(v, n.Node), Volume: name, Proxy: n.NodeKey})
		}
	}
	return bars
}

// Over reports whether the detach has ended and the old mount is gone. The proxy's record must be read after the volume's:
// a release lists the volume as lost first.
func (b Bar) Over(v lease.Volume, proxy lease.Node) bool {
	return v.Sequence != b.Sequence && !slices.Contains(proxy.Lost, b.Volume)
}
