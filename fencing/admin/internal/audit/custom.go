package audit

import (
	"bytes"
	"cmp"
	"encoding/json"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
)

// kedaMaxReplicas is KEDA's default.
const kedaMaxReplicas = 100

// custom is an object of a kind that Kubernetes does not define. Its pod templates are found by their shape.
type custom struct {
	metav1.TypeMeta
	metav1.ObjectMeta `json:"metadata"`
	Spec              json.RawMessage `json:"spec"`
	// Objects are those of an OpenShift Template.
	Objects json.RawMessage `json:"objects"`
}

// knownFields are those of Argo's Rollout, OpenShift's DeploymentConfig, and KEDA's ScaledObject.
type knownFields struct {
	Replicas *int32
	Strategy struct {
		Type          appsv1.DeploymentStrategyType
		RollingParams *appsv1.RollingUpdateDeployment
		BlueGreen     json.RawMessage
		Canary        struct {
			appsv1.RollingUpdateDeployment
			Steps []json.RawMessage
		}
	}
	WorkloadRef, ScaleTargetRef struct{ Kind, Name string }
	MaxReplicaCount             *int32
}

func (inv *Inventory) addCustom(kind metav1.TypeMeta, from fileObject) error {
	object := custom{}
	if err := from.decode(&object); err != nil {
		return err
	}
	if _, scales := object.scaler(); !scales && !namesAClaim(object.Spec) && !namesAClaim(object.Objects) {
		return nil
	}
	from.kind = kind.GroupVersionKind().GroupKind().String()
	return adder(from, &inv.customs)()
}

var claimFields = []string{"claimName", "existingClaim"}

func namesAClaim(raw json.RawMessage) bool {
	return slices.ContainsFunc(claimFields, func(field string) bool { return bytes.Contains(raw, []byte(`"`+field+`"`)) })
}

func (c *custom) groupKind() string { return c.GroupVersionKind().GroupKind().String() }

// fields leaves out what has another shape.
func (c *custom) fields() (fields knownFields) {
	_ = json.Unmarshal(c.Spec, &fields)
	return fields
}

// rollout reports false for a kind whose way of replacing pods is not known.
func (c *custom) rollout() (objects.Rollout, bool) {
	fields := c.fields()
	like := appsv1.Deployment{Spec: appsv1.DeploymentSpec{Replicas: fields.Replicas}}
	switch strategy := fields.Strategy; c.groupKind() {
	case "Rollout.argoproj.io":
		like.Spec.Strategy.RollingUpdate = &strategy.Canary.RollingUpdateDeployment
		rollout := objects.RolloutOf(&like)
		rollout.KeepsOldPod = rollout.KeepsOldPod || strategy.BlueGreen != nil || len(strategy.Canary.Steps) > 0
		return rollout, true
	case "DeploymentConfig.apps.openshift.io":
		like.Spec.Strategy = appsv1.DeploymentStrategy{Type: strategy.Type, RollingUpdate: strategy.RollingParams}
		return objects.RolloutOf(&like), strategy.Type != "Custom"
	default:
		return objects.Rollout{}, false
	}
}

func (c *custom) scaler() (scaler, bool) {
	s := scaler{name: c.Kind + " " + c.Name, namespace: c.Namespace, fromZero: true}
	switch c.groupKind() {
	case "ScaledObject.keda.sh":
		fields := c.fields()
		s.kind, s.target, s.most = cmp.Or(fields.ScaleTargetRef.Kind, "Deployment"), fields.ScaleTargetRef.Name, int(*cmp.Or(fields.MaxReplicaCount, new(int32(kedaMaxReplicas))))
	case "Rollout.argoproj.io":
		fields := c.fields()
		s.kind, s.target, s.most = fields.WorkloadRef.Kind, fields.WorkloadRef.Name, objects.ReplicasOf(fields.Replicas)
		s.rollout, _ = c.rollout()
	}
	return s, s.target != ""
}

// workloads returns one for each pod template that has a claim, and the claims that are named outside any.
func (c *custom) workloads() (found []workload, otherClaims []string) {
	like := workload{kind: c.Kind, ObjectMeta: &c.ObjectMeta, pods: 1, custom: true}
	var known bool
	if like.rollout, known = c.rollout(); !known {
		like.unknownRollout = true
	}
	if c.groupKind() == "ScaledJob.keda.sh" {
		like.pods, like.unknownRollout = int(*cmp.Or(c.fields().MaxReplicaCount, new(int32(kedaMaxReplicas)))), false
	}
	var walk func(json.RawMessage, workload)
	walk = func(raw json.RawMessage, w workload) {
		var list []json.RawMessage
		var fields map[string]json.RawMessage
		if !namesAClaim(raw) || json.Unmarshal(raw, &fields) != nil && json.Unmarshal(raw, &list) != nil {
			return
		}
		var spec corev1.PodSpec
		if fields["containers"] != nil && json.Unmarshal(raw, &spec) == nil && len(spec.Volumes) > 0 {
			w.spec, w.replicas = &spec, w.pods
			found = append(found, w)
			return
		}
		var metadata metav1.ObjectMeta
		if json.Unmarshal(fields["metadata"], &metadata) == nil {
			w.podLabels = metadata.Labels
		}
		for _, count := range []string{"replicas", "parallelism"} {
			_ = json.Unmarshal(fields[count], &w.pods) // It stays as it is unless that is a number.
		}
		for _, name := range slices.Sorted(maps.Keys(fields)) {
			var claim string
			if slices.Contains(claimFields, name) && json.Unmarshal(fields[name], &claim) == nil && claim != "" && !slices.Contains(otherClaims, claim) {
				otherClaims = append(otherClaims, claim)
			}
			list = append(list, fields[name])
		}
		for _, item := range list {
			walk(item, w)
		}
	}
	walk(c.Spec, like)
	walk(c.Objects, like)
	return found, otherClaims
}
