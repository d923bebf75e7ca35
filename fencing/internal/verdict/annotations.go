package verdict

import (
	"encoding/json"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/lease"
)

// The annotations that mirror a verdict onto its claim. They are for display: whoever can edit the claim can forge them.
const (
	verdictAnnotation = "csi-fence.io/verdict"
	holderAnnotation  = "csi-fence.io/holder"
	tokenAnnotation   = "csi-fence.io/token"
	statusAnnotation  = "csi-fence.io/status"
)

const (
	mirrorFormat = 1
	// mostMirroredNotes keeps a Deployment with hundreds of waiting replicas from swelling its claim.
	mostMirroredNotes = 20
)

type mirrored struct {
	Format int `json:"format"`
	Claim
}

// IsMirrored reports whether an annotation of a claim is part of the mirror.
func IsMirrored(key string) bool {
	return key == verdictAnnotation || key == holderAnnotation || key == tokenAnnotation || key == statusAnnotation
}

// Annotations returns the mirror of c.
func Annotations(c Claim) (map[string]string, error) {
	c.VolumeID = "" // A handle can name servers and paths, which a tenant has no right to see.
	c.Notes = c.Notes[:min(len(c.Notes), mostMirroredNotes)]
	status, err := json.Marshal(mirrored{Format: mirrorFormat, Claim: c})
	if err != nil {
		return nil, err
	}
	annotations := map[string]string{verdictAnnotation: string(c.Verdict), statusAnnotation: string(status)}
	if c.Holder != nil {
		annotations[holderAnnotation], annotations[tokenAnnotation] = c.Holder.String(), c.Holder.Token.String()
	}
	return annotations, nil
}

// HasNewerMirror reports whether a later csi-fence wrote the claim's mirror.
func HasNewerMirror(claim *corev1.PersistentVolumeClaim) bool {
	var m struct{ Format int }
	return json.Unmarshal([]byte(claim.Annotations[statusAnnotation]), &m) == nil && m.Format > mirrorFormat
}

// FromMirror returns what the controller last wrote onto the claim, and whether there is such a thing.
func FromMirror(claim *corev1.PersistentVolumeClaim) (Claim, bool) {
	c := Claim{Ref: lease.Ref{Namespace: claim.Namespace, Name: claim.Name}, PV: claim.Spec.VolumeName}
	var m mirrored
	err := json.Unmarshal([]byte(claim.Annotations[statusAnnotation]), &m)
	switch {
	case c.PV == "":
		return c.judged(Unknown, "not bound yet"), false
	case m.Format > mirrorFormat:
		return c.judged(Unknown, fmt.Sprintf("annotation %s: %v", statusAnnotation, lease.ErrNewerFormat)), false
	// A claim that was copied or restored brings the annotations of another.
	case err != nil || m.Format < 1 || m.Ref != c.Ref || m.PV != c.PV:
		return c.judged(Unknown, "no controller has put its status on the claim"), false
	}
	return m.Claim, true
}
