package verdict

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/lease"
)

func TestAMirrorIsBelievedOnlyOnItsOwnClaim(t *testing.T) {
	annotations, err := Annotations(Claim{Ref: lease.Ref{Namespace: "db", Name: "data"}, PV: "pv-1", VolumeID: "nas#/exports", Verdict: Protected})
	if err != nil || strings.Contains(annotations[statusAnnotation], "nas") {
		t.Fatalf("want a mirror without the volume's handle, got %v, %v", annotations, err)
	}
	status := annotations[statusAnnotation]
	for name, c := range map[string]struct {
		claim, pv, status string
		want              Verdict
	}{
		"its own":        {"data", "pv-1", status, Protected},
		"a copy":         {"clone", "pv-1", status, Unknown},
		"restored":       {"data", "pv-2", status, Unknown},
		"cut short":      {"data", "pv-1", status[:20], Unknown},
		"a newer format": {"data", "pv-1", strings.Replace(status, `"format":1`, `"format":2`, 1), Unknown},
	} {
		claim := &corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: "db", Name: c.claim, Annotations: map[string]string{statusAnnotation: c.status}},
			Spec:       corev1.PersistentVolumeClaimSpec{VolumeName: c.pv},
		}
		if got, _ := FromMirror(claim); got.Verdict != c.want {
			t.Errorf("%s: got %s (%s), want %s", name, got.Verdict, got.Why, c.want)
		}
	}
}
