package audit

import (
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// pinnedTo returns the one node on which the pods can run, or "".
func pinnedTo(spec *corev1.PodSpec) string {
	if spec.NodeName != "" {
		return spec.NodeName
	} else if node := spec.NodeSelector[corev1.LabelHostname]; node != "" {
		return node
	}
	if required := requiredNodes(spec); required != nil && len(required.NodeSelectorTerms) == 1 {
		term := required.NodeSelectorTerms[0]
		for _, r := range slices.Concat(term.MatchExpressions, term.MatchFields) {
			if r.Operator == corev1.NodeSelectorOpIn && len(r.Values) == 1 && (r.Key == corev1.LabelHostname || r.Key == metav1.ObjectNameField) {
				return r.Values[0]
			}
		}
	}
	return ""
}

func requiredNodes(spec *corev1.PodSpec) *corev1.NodeSelector {
	if spec.Affinity == nil || spec.Affinity.NodeAffinity == nil {
		return nil
	}
	return spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution
}

// companions returns the selectors of the pods whose node the workload has to share.
func (w workload) companions() (selectors []*metav1.LabelSelector) {
	if w.spec.Affinity != nil && w.spec.Affinity.PodAffinity != nil {
		for _, term := range w.spec.Affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution {
			if term.TopologyKey == corev1.LabelHostname && term.LabelSelector != nil {
				selectors = append(selectors, term.LabelSelector)
			}
		}
	}
	return selectors
}

// follows reports whether w has to run beside other, or beside the same pods as other does.
func (w workload) follows(other workload) bool {
	return slices.ContainsFunc(w.companions(), func(companion *metav1.LabelSelector) bool {
		selector, err := metav1.LabelSelectorAsSelector(companion)
		return err == nil && selector.Matches(labels.Set(other.podLabels)) ||
			slices.ContainsFunc(other.companions(), func(theirs *metav1.LabelSelector) bool { return reflect.DeepEqual(theirs, companion) })
	})
}

// together reports whether something keeps the pods of two users of the claim on one node. They may be the same.
func (c *auditedClaim) together(a, b claimUser) bool {
	node := pinnedTo(a.spec)
	return c.oneNode || node != "" && node == pinnedTo(b.spec) || a.follows(b.workload) || b.follows(a.workload)
}
