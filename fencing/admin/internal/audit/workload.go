package audit

import (
	"maps"
	"slices"
	"strconv"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/lease"
)

// maxOrdinals bounds the claims that one StatefulSet can stand for.
const maxOrdinals = 1000

// workload is anything that makes pods, or a pod that nothing known makes.
type workload struct {
	kind string
	*metav1.ObjectMeta
	spec      *corev1.PodSpec
	podLabels map[string]string
	// pods is how many can run at once, if need be because of scaledBy. A DaemonSet counts as two. replicas is its own setting.
	pods, replicas int
	scaledBy       string
	rollout        objects.Rollout
	// custom marks one whose rollout is not a Kubernetes kind's, and unknownRollout one of which nothing is known.
	custom, unknownRollout bool
	// overlaps is set for a CronJob that starts a run while the last goes on.
	overlaps bool
	// templates are a StatefulSet's. Each of its pods has claims of its own from them.
	templates []corev1.PersistentVolumeClaim
	// firstOrdinal is the number of a StatefulSet's first pod.
	firstOrdinal int
}

func (w workload) String() string { return nameOf(w.kind, w.Namespace, w.Name) }

func nameOf(kind, namespace, name string) string { return kind + " " + namespace + "/" + name }

func podsOfJob(job batchv1.JobSpec) int {
	if job.Completions != nil {
		return min(objects.ReplicasOf(job.Parallelism), int(*job.Completions))
	}
	return objects.ReplicasOf(job.Parallelism)
}

// endsByItself reports whether a pod that waits for this one is sure to get its turn.
func (w workload) endsByItself() bool {
	return w.spec.RestartPolicy == corev1.RestartPolicyNever || w.spec.RestartPolicy == corev1.RestartPolicyOnFailure || w.kind == "Job" || w.kind == "CronJob"
}

func fromTemplate(kind string, metadata *metav1.ObjectMeta, template *corev1.PodTemplateSpec, pods int) workload {
	return workload{kind: kind, ObjectMeta: metadata, spec: &template.Spec, podLabels: template.Labels, pods: pods, replicas: pods}
}

func fromDaemonSet(d *appsv1.DaemonSet) workload {
	w := fromTemplate("DaemonSet", &d.ObjectMeta, &d.Spec.Template, 2)
	// Only a cluster can say how many nodes another selector picks.
	narrowed := requiredNodes(w.spec) != nil || slices.ContainsFunc(slices.Collect(maps.Keys(w.spec.NodeSelector)), func(key string) bool { return key != corev1.LabelOSStable })
	if pinnedTo(w.spec) != "" || narrowed && d.Status.ObservedGeneration > 0 && d.Status.DesiredNumberScheduled <= 1 {
		w.pods = 1
	}
	if update := d.Spec.UpdateStrategy.RollingUpdate; update != nil && update.MaxSurge != nil && d.Spec.UpdateStrategy.Type != appsv1.OnDeleteDaemonSetStrategyType {
		surge, _ := intstr.GetScaledValueFromIntOrPercent(update.MaxSurge, 1, true) // The API server refuses what is no number.
		w.rollout = objects.Rollout{Rolling: surge > 0, KeepsOldPod: surge > 0}
	}
	return w
}

func fromJob(j *batchv1.Job) workload {
	w := fromTemplate("Job", &j.ObjectMeta, &j.Spec.Template, podsOfJob(j.Spec))
	if isTrue(j.Spec.Suspend) || slices.ContainsFunc(j.Status.Conditions, func(c batchv1.JobCondition) bool {
		return (c.Type == batchv1.JobComplete || c.Type == batchv1.JobFailed) && c.Status == corev1.ConditionTrue
	}) {
		w.pods = 0
	}
	return w
}

func isTrue(flag *bool) bool { return flag != nil && *flag }

func (inv *Inventory) allWorkloads() (all []workload) {
	for _, d := range inv.deployments {
		w := fromTemplate("Deployment", &d.ObjectMeta, &d.Spec.Template, objects.ReplicasOf(d.Spec.Replicas))
		w.rollout = objects.RolloutOf(d)
		all = append(all, w)
	}
	for _, s := range inv.statefulSets {
		w := fromTemplate("StatefulSet", &s.ObjectMeta, &s.Spec.Template, objects.ReplicasOf(s.Spec.Replicas))
		if w.templates = s.Spec.VolumeClaimTemplates; s.Spec.Ordinals != nil {
			w.firstOrdinal = int(s.Spec.Ordinals.Start)
		}
		all = append(all, w)
	}
	for _, r := range inv.replicaSets {
		all = append(all, fromTemplate("ReplicaSet", &r.ObjectMeta, &r.Spec.Template, objects.ReplicasOf(r.Spec.Replicas)))
	}
	for _, r := range inv.controllers {
		if r.Spec.Template != nil {
			all = append(all, fromTemplate("ReplicationController", &r.ObjectMeta, r.Spec.Template, objects.ReplicasOf(r.Spec.Replicas)))
		}
	}
	for _, d := range inv.daemonSets {
		all = append(all, fromDaemonSet(d))
	}
	for _, c := range inv.cronJobs {
		// A suspended one starts nothing. A run that it has started counts by itself.
		if job := &c.Spec.JobTemplate.Spec; !isTrue(c.Spec.Suspend) {
			w := fromTemplate("CronJob", &c.ObjectMeta, &job.Template, podsOfJob(*job))
			w.overlaps = c.Spec.ConcurrencyPolicy != batchv1.ForbidConcurrent
			all = append(all, w)
		}
	}
	for _, j := range inv.jobs {
		all = append(all, fromJob(j))
	}
	for _, p := range inv.pods {
		if !objects.IsFinished(p) {
			all = append(all, workload{kind: "Pod", ObjectMeta: &p.ObjectMeta, spec: &p.Spec, podLabels: p.Labels, pods: 1})
		}
	}
	for _, c := range inv.customs {
		found, _ := c.workloads()
		all = append(all, found...)
	}
	return all
}

// workloads leaves out what another of them has made, and sets apart those that run no pods.
func (inv *Inventory) workloads() (active, idle []workload) {
	all, scalers, known := inv.allWorkloads(), inv.scalers(), map[string]bool{}
	for _, w := range all {
		known[w.String()] = true
	}
	for _, w := range all {
		owner := metav1.GetControllerOfNoCopy(w)
		switch scalers.apply(&w); {
		case owner != nil && known[nameOf(owner.Kind, w.Namespace, owner.Name)]:
		case w.pods <= 0:
			idle = append(idle, w)
		default:
			active = append(active, w)
		}
	}
	return active, idle
}

// claimUser is a workload's use of one claim.
type claimUser struct {
	workload
	claim lease.Ref
	// template is set where the claim comes from a StatefulSet's template.
	template *corev1.PersistentVolumeClaim
	// ordinal is then the number of its one pod.
	ordinal int
	// readOnly is what the CSI driver sees. onlyReads is what the containers get.
	readOnly, onlyReads bool
}

func (w workload) users() []claimUser {
	var users []claimUser
	for _, volume := range w.spec.Volumes {
		source := volume.PersistentVolumeClaim
		if source == nil || slices.ContainsFunc(w.templates, func(t corev1.PersistentVolumeClaim) bool { return t.Name == volume.Name }) {
			continue
		}
		u := claimUser{workload: w, claim: lease.Ref{Namespace: w.Namespace, Name: source.ClaimName}, readOnly: source.ReadOnly}
		if i := slices.IndexFunc(users, func(other claimUser) bool { return other.claim == u.claim }); i >= 0 {
			u.readOnly, users = u.readOnly && users[i].readOnly, slices.Delete(users, i, i+1)
		}
		u.onlyReads = u.readOnly || objects.MountsOnlyToRead(w.spec, source.ClaimName)
		users = append(users, u)
	}
	for i, template := range w.templates {
		for n := range min(w.pods, maxOrdinals) {
			name := template.Name + "-" + w.Name + "-" + strconv.Itoa(w.firstOrdinal+n)
			u := claimUser{workload: w, ordinal: n, claim: lease.Ref{Namespace: w.Namespace, Name: name}, template: &w.templates[i]}
			u.pods = 1
			users = append(users, u)
		}
	}
	return users
}

// isVolume reports whether one of the pod's volumes is this claim.
func (u claimUser) isVolume(name string) bool {
	if u.template != nil {
		return name == u.template.Name
	}
	return slices.ContainsFunc(u.spec.Volumes, func(v corev1.Volume) bool {
		return v.Name == name && v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == u.claim.Name
	})
}
