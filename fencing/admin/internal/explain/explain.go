// Package explain finds the reasons that a pod does not start, or does not finish terminating.
package explain

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/shell"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// Result is the internal form of admin.Explanation, which documents the fields.
type Result struct {
	Node     string
	State    string
	Findings finding.List
	Unseen   []string
}

// RecordPlace is the internal form of admin.RecordPlace, which documents the fields.
type RecordPlace struct {
	LeaseNamespace, EtcdPrefix string
}

// Pod implements admin.Client.Explain.
func Pod(ctx context.Context, c *client.Client, ref lease.Ref, records RecordPlace) (Result, error) {
	if c.Kube == nil {
		return Result{}, client.ErrNoKubernetes
	}
	pod, err := c.Kube.CoreV1().Pods(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	if err != nil {
		return Result{}, err
	}
	s := &podState{pod: pod, now: c.Now(), records: records}
	unseen, err := readRelated(ctx, c, s)
	if err != nil {
		return Result{}, err
	}
	state := string(pod.Status.Phase)
	if pod.DeletionTimestamp != nil {
		state = "Terminating"
	}
	return Result{Node: pod.Spec.NodeName, State: state, Findings: s.explain().Sorted(), Unseen: unseen}, nil
}

func (s *podState) explain() finding.List {
	var f finding.List
	stuck := s.pod.DeletionTimestamp == nil && !objects.IsFinished(s.pod) && !s.runs()
	switch {
	case s.pod.DeletionTimestamp != nil:
		s.explainTerminating(&f)
	case s.pod.Status.Phase == corev1.PodFailed:
		f.Add(finding.Problem, "failed", "the pod has failed, and does not start again%s.", finding.Suffix(cmp.Or(s.pod.Status.Message, s.pod.Status.Reason))).
			AddStep("See how its containers ended:", s.kubectl("describe", "pod", s.pod.Name)...)
	case stuck:
		s.explainNotRunning(&f)
	case s.runs():
		s.explainRunning(&f)
	}
	for _, u := range s.podClaims() {
		s.explainNotes(&f, u)
		s.describeVolume(&f, u)
	}
	if stuck && !f.Has(finding.Problem) {
		f.Add(finding.Problem, "cause-unknown", "the pod is not running, and the cause is unknown. It was created %s ago.", elapsed(s.pod.CreationTimestamp.Time, s.now)).
			AddStep("If it is not about to start, its Events and kubelet's log on its node may say more:", s.kubectl("describe", "pod", s.pod.Name)...)
	}
	return f
}

// runs does not go by the phase alone. That stays Running while containers are stopped, or wait for their volumes after a reboot.
func (s *podState) runs() bool {
	stopped := func(c corev1.ContainerStatus) bool {
		return c.State.Waiting != nil || c.State.Terminated != nil && (c.State.Terminated.ExitCode != 0 || s.pod.Spec.RestartPolicy == corev1.RestartPolicyAlways)
	}
	refused := func(u podClaim) bool { return s.ownNote(u.Claim, lease.NoteWaiting) != nil }
	return s.pod.Status.Phase == corev1.PodRunning && !slices.ContainsFunc(s.pod.Status.ContainerStatuses, stopped) && !slices.ContainsFunc(s.podClaims(), refused)
}

// isHolder reports whether the volume's hold is the pod's own, or that of its node and shared with it.
func (s *podState) isHolder(c verdict.Claim) bool {
	if c.Holder == nil {
		return false
	}
	users := c.Holder.Users()
	return slices.ContainsFunc(slices.Concat(users.Writers, users.Readers), func(pod lease.Pod) bool { return pod.UID == lease.PodUID(s.pod.UID) }) ||
		c.Policy.Scope == lease.ScopeNode && c.Holder.Node == s.pod.Spec.NodeName
}

func (s *podState) describeVolume(f *finding.List, u podClaim) {
	switch c := u.Claim; {
	case u.pvc == nil || c.PV == "" || c.Damaged:
	case c.Verdict != verdict.Protected:
		f.Add(finding.Warning, "not-protected", "volume %s is %s: %s.", c.Ref, c.Verdict, c.Why)
	case slices.ContainsFunc(s.proxies, func(p verdict.Proxy) bool { return p.Windows && p.Node == s.pod.Spec.NodeName }):
		f.Add(finding.Warning, "not-protected", "volume %s is not fenced on this pod's node: csi-fence does not run on Windows.", c.Ref)
	case s.isHolder(c) && !c.Holder.Replaced && u.ReadOnly:
		f.Add(finding.Info, "holds", "this pod reads volume %s, and keeps it on its node.", c.Ref)
	case s.isHolder(c) && !c.Holder.Replaced:
		f.Add(finding.Info, "holds", "this pod holds volume %s (%s).", c.Ref, s.tokenAndAge(c))
	}
	if c := u.Claim; c.Pending != nil {
		f.Add(finding.Info, "pending-edit", "volume %s gets scope %s and failover %s once %s.", c.Ref, c.Pending.Scope, c.Pending.Failover, cmp.Or(c.PendingUntil, "it is unmounted"))
	}
	if u.Claim.Ignored != "" {
		f.Add(finding.Warning, "ignored-annotation", "claim %s: %s.", u.Claim.Ref, u.Claim.Ignored)
	}
}

func (s *podState) tokenAndAge(c verdict.Claim) string {
	return fmt.Sprintf("token %d, for %s", c.Holder.Token, elapsed(c.Holder.Since, s.now))
}

// kubectl returns the words of a command in the pod's namespace.
func (s *podState) kubectl(words ...string) []string { return shell.Kubectl(s.pod.Namespace, words...) }

func elapsed(since, now time.Time) string { return duration.HumanDuration(max(0, now.Sub(since))) }
