package cluster

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/lease"
)

type volume struct {
	pv       corev1.PersistentVolume
	claim    corev1.PersistentVolumeClaim
	class    storagev1.StorageClass
	defaults lease.Policy
}

func policyWith(edit func(*volume)) (lease.Policy, error) {
	var v volume
	v.pv.Name, v.class.Name, v.claim.Namespace, v.claim.Name = "pv", "fast", "db", "data"
	v.pv.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany, corev1.ReadWriteOnce}
	v.claim.Spec.AccessModes = v.pv.Spec.AccessModes[1:]
	edit(&v)
	return PolicyFor(&v.pv, &v.claim, &v.class, v.defaults)
}

func scope(value string) map[string]string { return map[string]string{fencing.ScopeAnnotation: value} }

var auto = map[string]string{fencing.FailoverAnnotation: "Auto"}

func autoWithin(key string, values ...string) func(*volume) {
	return func(v *volume) {
		v.class.Annotations = auto
		v.pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: key, Operator: corev1.NodeSelectorOpIn, Values: values}},
		}}}}
	}
}

func TestPolicyFor(t *testing.T) {
	manual := func(scope lease.Scope) lease.Policy {
		return lease.Policy{Scope: scope, Failover: lease.FailoverManual}
	}
	automatic := lease.Policy{Scope: lease.ScopePod, Failover: lease.FailoverAuto}
	pinned := lease.Policy{Scope: lease.ScopePod, Failover: lease.FailoverManual, WhyManual: lease.ObstaclePinned}
	for name, c := range map[string]struct {
		edit func(*volume)
		want lease.Policy
	}{
		"the claim's access mode counts, not the PV's": {func(*volume) {}, manual(lease.ScopePod)},
		"RWX is off": {func(v *volume) { v.claim.Spec.AccessModes = v.pv.Spec.AccessModes },
			lease.Policy{Scope: lease.ScopeOff, Failover: lease.FailoverManual, Shared: true}},
		"the claim comes before the PV": {func(v *volume) { v.claim.Annotations, v.pv.Annotations = scope("Node"), scope("off") }, manual(lease.ScopeNode)},
		"the PV before the class":       {func(v *volume) { v.pv.Annotations, v.class.Annotations = scope("off"), scope("node") }, manual(lease.ScopeOff)},
		"the class before the flag":     {func(v *volume) { v.class.Annotations, v.defaults.Scope = scope("node"), lease.ScopeOff }, manual(lease.ScopeNode)},
		"a tenant cannot ask for auto":  {func(v *volume) { v.claim.Annotations = auto }, manual(lease.ScopePod)},
		"a zone is no pin":              {autoWithin(corev1.LabelTopologyZone, "a"), automatic},
		"nor are two hosts":             {autoWithin(corev1.LabelHostname, "n1", "n2"), automatic},
		"one host is":                   {autoWithin(corev1.LabelHostname, "n1"), pinned},
		"so is a driver's own node key": {autoWithin("topology.topolvm.io/node", "n1"), pinned},
	} {
		if got, err := policyWith(c.edit); got != c.want || err != nil {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestAnUnknownValueNamesItsObject(t *testing.T) {
	_, err := policyWith(func(v *volume) { v.class.Annotations = scope("pods") })
	if err == nil || !strings.Contains(err.Error(), `csi-fence.io/scope on StorageClass fast: "pods" is not one of [pod node off]`) {
		t.Fatalf("got %v", err)
	}
}

func TestAHeldVolumeKeepsItsPolicyWhileAnObjectIsMissingOrMistyped(t *testing.T) {
	held := lease.Policy{Scope: lease.ScopePod, Failover: lease.FailoverAuto, Shared: true}
	pv := &corev1.PersistentVolume{Spec: corev1.PersistentVolumeSpec{StorageClassName: "fast"}}
	claim := func(scope string) *corev1.PersistentVolumeClaim {
		c := &corev1.PersistentVolumeClaim{Spec: corev1.PersistentVolumeClaimSpec{AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany}}}
		if scope != "" {
			c.Annotations = map[string]string{fencing.ScopeAnnotation: scope}
		}
		return c
	}
	for name, test := range map[string]struct {
		claim *corev1.PersistentVolumeClaim
		class *storagev1.StorageClass
		want  lease.Policy
	}{
		"the class is being made anew": {claim(""), nil, held},
		"the claim is gone":            {nil, &storagev1.StorageClass{}, held},
		"a typo":                       {claim("of"), &storagev1.StorageClass{}, held},
		"an edit, with no class":       {claim("node"), nil, lease.Policy{Scope: lease.ScopeNode, Failover: lease.FailoverAuto, Shared: true}},
		"the class has lost its own":   {claim(""), &storagev1.StorageClass{}, lease.Policy{Scope: lease.ScopePod, Failover: lease.FailoverManual, Shared: true}},
		"off, in so many words":        {claim("off"), nil, lease.Policy{Scope: lease.ScopeOff, Failover: lease.FailoverAuto, Shared: true}},
	} {
		if got := PolicyWhileHeld(pv, test.claim, test.class, lease.Policy{}, held); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}
