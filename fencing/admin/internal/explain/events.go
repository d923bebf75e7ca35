package explain

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
)

func (s *podState) hasMounts() bool {
	return slices.ContainsFunc(s.pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReadyToStartContainers && c.Status == corev1.ConditionTrue
	})
}

// quoteEvents reports the pod's Events until its volumes are mounted. A caller with few rights may see nothing else.
func (s *podState) quoteEvents(f *finding.List) {
	if s.hasMounts() {
		return
	}
	if refusal := s.latestEvent(string(cluster.EventRefused), ""); refusal != nil && !f.Has(finding.Problem) {
		f.Add(finding.Problem, "refused", "the proxy refused a mount %s ago%s.", elapsed(lastSeen(refusal), s.now), finding.Suffix(refusal.Message))
	}
	severity := finding.Problem
	if f.Has(finding.Problem) {
		severity = finding.Info
	}
	for _, reason := range []string{"FailedAttachVolume", "FailedMount", "FailedMapVolume", "FailedCreatePodSandBox"} {
		if event := s.latestEvent(reason, ""); event != nil {
			found := f.Add(severity, "event", "Kubernetes reported %s %s ago%s.", reason, elapsed(lastSeen(event), s.now), finding.Suffix(event.Message))
			if severity == finding.Problem {
				found.AddStep("For all of the pod's Events:", s.kubectl("events", "--for", "pod/"+s.pod.Name)...)
			}
		}
	}
}

func (s *podState) latestEvent(reason, mentioning string) (latest *corev1.Event) {
	for _, event := range s.events {
		// A StatefulSet's earlier pod had the same name.
		ours := event.InvolvedObject.UID == "" || event.InvolvedObject.UID == s.pod.UID
		if ours && event.Reason == reason && strings.Contains(event.Message, mentioning) && (latest == nil || lastSeen(event).After(lastSeen(latest))) {
			latest = event
		}
	}
	return latest
}

func lastSeen(event *corev1.Event) time.Time {
	switch {
	case event.Series != nil:
		return event.Series.LastObservedTime.Time
	case !event.LastTimestamp.IsZero():
		return event.LastTimestamp.Time
	default:
		return event.EventTime.Time
	}
}
