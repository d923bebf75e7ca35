// Package cluster is what the agent and the controller know of Kubernetes: policy, pods and Events.
package cluster

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/lease"
)

// PolicyError is an annotation with a value that csi-fence does not know.
type PolicyError struct {
	object, annotation string
	cause              error
}

func (e *PolicyError) Error() string {
	return fmt.Sprintf("annotation %s on %s: %v", e.annotation, e.object, e.cause)
}

type annotated struct {
	object      string
	annotations map[string]string
}

// PolicyFor returns the policy that a volume gets when it is next taken. The claim and the class may be nil.
// The defaults are the proxy's flags. Any error is a *PolicyError.
func PolicyFor(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, defaults lease.Policy) (lease.Policy, error) {
	// Failover can reboot a node, so it is read only from objects that tenants cannot edit.
	admins := []annotated{{"PersistentVolume " + pv.Name, pv.Annotations}}
	if class != nil {
		admins = append(admins, annotated{"StorageClass " + class.Name, class.Annotations})
	}
	all := admins
	if claim != nil {
		all = slices.Insert(slices.Clone(admins), 0, annotated{"PersistentVolumeClaim " + claim.Namespace + "/" + claim.Name, claim.Annotations})
	}
	scope, err := firstAnnotation(all, fencing.ScopeAnnotation, lease.ParseScope)
	if err != nil {
		return lease.Policy{}, err
	}
	failover, err := firstAnnotation(admins, fencing.FailoverAnnotation, lease.ParseFailover)
	if err != nil {
		return lease.Policy{}, err
	}
	policy := DefaultPolicy(defaults, isShared(pv, claim))
	policy.Scope, policy.Failover = cmp.Or(scope, policy.Scope), cmp.Or(failover, policy.Failover)
	if policy.Failover != lease.FailoverManual && IsPinned(pv) {
		policy.Failover, policy.WhyManual = lease.FailoverManual, lease.ObstaclePinned
	}
	return policy, nil
}

// PolicyWhileHeld is PolicyFor a volume that is held. What is missing or mistyped changes nothing:
// a StorageClass that is deleted to be made anew must not take a running database back to the defaults.
func PolicyWhileHeld(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, defaults, held lease.Policy) lease.Policy {
	if pv == nil || claim == nil {
		return held
	}
	if class == nil && pv.Spec.StorageClassName != "" {
		defaults = held
	}
	// Off is the default of a shared volume. An annotation that is pruned by mistake must not let in every pod that waits.
	if held.Shared && defaults.Scope == "" {
		defaults.Scope = held.Scope
	}
	policy, err := PolicyFor(pv, claim, class, defaults)
	if err != nil || policy.Scope == held.Scope && policy.Failover == held.Failover {
		return held
	}
	return policy
}

// DefaultPolicy returns the policy of a volume with no annotations.
func DefaultPolicy(defaults lease.Policy, shared bool) lease.Policy {
	scope := lease.ScopePod
	if shared {
		scope = lease.ScopeOff
	}
	return lease.Policy{Scope: cmp.Or(defaults.Scope, scope), Failover: cmp.Or(defaults.Failover, lease.FailoverManual), Shared: shared}
}

func firstAnnotation[T ~string](objects []annotated, key string, parse func(string) (T, error)) (T, error) {
	for _, o := range objects {
		if text, set := o.annotations[key]; set {
			value, err := parse(text)
			if err != nil {
				return "", &PolicyError{object: o.object, annotation: key, cause: err}
			}
			return value, nil
		}
	}
	return "", nil
}

// isShared goes by what the claim asked for: a PV often lists every mode that its storage could support.
func isShared(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) bool {
	modes := pv.Spec.AccessModes
	if claim != nil {
		modes = claim.Spec.AccessModes
	}
	return slices.Contains(modes, corev1.ReadWriteMany) || !slices.ContainsFunc(modes, func(mode corev1.PersistentVolumeAccessMode) bool {
		return mode == corev1.ReadWriteOnce || mode == corev1.ReadWriteOncePod
	})
}

// IsPinned reports whether the PV's affinity names one node.
func IsPinned(pv *corev1.PersistentVolume) bool {
	if pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil || len(pv.Spec.NodeAffinity.Required.NodeSelectorTerms) != 1 {
		return false
	}
	term := pv.Spec.NodeAffinity.Required.NodeSelectorTerms[0]
	return slices.ContainsFunc(slices.Concat(term.MatchExpressions, term.MatchFields), func(r corev1.NodeSelectorRequirement) bool {
		return r.Operator == corev1.NodeSelectorOpIn && len(r.Values) == 1 && namesOneNode.MatchString(r.Key)
	})
}

// Node-local drivers use keys of their own, such as topology.topolvm.io/node and openebs.io/nodename.
var namesOneNode = regexp.MustCompile(`(?i)^metadata\.name$|[/.](hostname|node|nodename|nodeid)$`)
