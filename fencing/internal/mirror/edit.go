package mirror

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/component-helpers/storage/ephemeral"

	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// podTokenPrefix, with the name of one of a pod's volumes, is the annotation with that pod's own token.
const podTokenPrefix = "token.csi-fence.io/"

// Edit is a change to the annotations of one claim or pod.
type Edit struct {
	object metav1.Object
	// annotations has nil for each one to remove.
	annotations map[string]*string
}

// appendEdit adds the edit, if any, after which the object has want and none of the others that are ours.
func appendEdit(edits []Edit, object metav1.Object, want map[string]string, ours func(string) bool) []Edit {
	changes := map[string]*string{}
	for key := range object.GetAnnotations() {
		if _, wanted := want[key]; !wanted && ours(key) {
			changes[key] = nil
		}
	}
	for key, value := range want {
		if object.GetAnnotations()[key] != value {
			changes[key] = &value
		}
	}
	if len(changes) == 0 {
		return edits
	}
	return append(edits, Edit{object: object, annotations: changes})
}

// Removal returns the edits that take the mirror off these objects.
func Removal(claims []*corev1.PersistentVolumeClaim, pods []*corev1.Pod) (edits []Edit) {
	for _, pod := range pods {
		edits = appendEdit(edits, pod, nil, func(key string) bool { return strings.HasPrefix(key, podTokenPrefix) })
	}
	for _, claim := range claims {
		edits = appendEdit(edits, claim, nil, verdict.IsMirrored)
	}
	return edits
}

// reflection returns the edits that bring the mirror up to date. Pods come first, since programs read theirs.
func reflection(claims []*corev1.PersistentVolumeClaim, verdicts []verdict.Claim, pods []*corev1.Pod) (edits []Edit, err error) {
	var onClaims []Edit
	held := map[lease.Ref]verdict.Claim{}
	for i, claim := range claims {
		judged := verdicts[i]
		if judged.Holder != nil {
			held[judged.Ref] = judged
		}
		want, err := verdict.Annotations(judged)
		if err != nil {
			return nil, err
		}
		if edit := appendEdit(nil, claim, want, verdict.IsMirrored); edit != nil && !verdict.HasNewerMirror(claim) {
			onClaims = append(onClaims, edit...)
		}
	}
	for _, pod := range pods {
		// A pod keeps a token that it has lost: that is how it finds out that the token is stale.
		edits = appendEdit(edits, pod, tokensOf(pod, held), func(string) bool { return false })
	}
	return append(edits, onClaims...), nil
}

func tokensOf(pod *corev1.Pod, held map[lease.Ref]verdict.Claim) map[string]string {
	tokens := map[string]string{}
	for _, volume := range pod.Spec.Volumes {
		name, writable := claimOf(pod, volume)
		claim, isHeld := held[lease.Ref{Namespace: pod.Namespace, Name: name}]
		if !isHeld || !writable {
			continue
		}
		sharesHold := claim.Policy.Scope == lease.ScopeNode && claim.Holder.Node == pod.Spec.NodeName &&
			(pod.Status.Phase == corev1.PodPending || pod.Status.Phase == corev1.PodRunning) && pod.DeletionTimestamp == nil
		if sharesHold || claim.Holder.Pod.UID == lease.PodUID(pod.UID) {
			tokens[podTokenPrefix+volume.Name] = claim.Holder.Token.String()
		}
	}
	return tokens
}

// claimOf returns the name of the claim behind one of a pod's volumes, or "" if it has none.
func claimOf(pod *corev1.Pod, volume corev1.Volume) (name string, writable bool) {
	switch {
	case volume.PersistentVolumeClaim != nil:
		return volume.PersistentVolumeClaim.ClaimName, !volume.PersistentVolumeClaim.ReadOnly
	case volume.Ephemeral != nil:
		return ephemeral.VolumeClaimName(pod, &volume), true
	default:
		return "", false
	}
}

// Apply patches the object, unless it is gone.
func (e Edit) Apply(ctx context.Context, client kubernetes.Interface) error {
	type metadata struct {
		// A StatefulSet's next pod has the same name, and must not get this one's token.
		UID         types.UID          `json:"uid"`
		Annotations map[string]*string `json:"annotations"`
	}
	patch, err := json.Marshal(map[string]metadata{"metadata": {UID: e.object.GetUID(), Annotations: e.annotations}})
	if err != nil {
		return err
	}
	namespace, name := e.object.GetNamespace(), e.object.GetName()
	if _, isPod := e.object.(*corev1.Pod); isPod {
		_, err = client.CoreV1().Pods(namespace).Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	} else {
		_, err = client.CoreV1().PersistentVolumeClaims(namespace).Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("annotate %s/%s: %w", namespace, name, err)
	}
	return nil
}
