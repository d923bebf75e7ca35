package doctor

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/deploy/inject"
	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/shell"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
)

func isDriver(spec corev1.PodSpec) bool {
	return slices.ContainsFunc(slices.Concat(spec.InitContainers, spec.Containers), func(c corev1.Container) bool {
		return strings.Contains(strings.Join(slices.Concat(c.Command, c.Args), " "), "kubelet-registration-path")
	})
}

func sidecarsOf(spec corev1.PodSpec) []corev1.Container {
	return slices.DeleteFunc(slices.Clone(spec.Containers), func(c corev1.Container) bool {
		return !strings.HasPrefix(c.Name, "csi-fence") || len(c.Args) == 0 || c.Args[0] != "proxy"
	})
}

// wantedSidecars returns the containers that the webhook would add to a pod now.
func wantedSidecars(pod corev1.PodTemplateSpec, options inject.Options) ([]corev1.Container, error) {
	podJSON, err := json.Marshal(pod)
	if err != nil {
		return nil, err
	}
	patch, err := inject.Patch(podJSON, options)
	if err != nil {
		return nil, err
	}
	var edits []struct {
		Path  string
		Value json.RawMessage
	}
	err = json.Unmarshal(patch, &edits)
	var sidecars []corev1.Container
	for _, edit := range edits {
		if edit.Path == "/spec/containers/-" {
			var sidecar corev1.Container
			err = errors.Join(err, json.Unmarshal(edit.Value, &sidecar))
			sidecars = append(sidecars, sidecar)
		}
	}
	return sidecars, err
}

func (e *examination) checkSelectors() {
	const compare = "Compare the chart's values with the drivers that this cluster has:"
	if e.webhookGone {
		e.Add(finding.Problem, "no-webhook", "the MutatingWebhookConfiguration %s is missing, so new driver pods start without the proxy", webhookName).
			AddStep("Upgrade the chart again, with the same values.")
	}
	for _, entry := range e.entries {
		var drivers, others []string
		for _, pod := range e.pods {
			if selected := entry.selects(pod.Namespace, pod.Labels); selected && isDriver(pod.Spec) {
				drivers = append(drivers, pod.Name)
			} else if selected {
				others = append(others, pod.Name)
			}
		}
		// A DaemonSet whose pods the webhook refuses has none, and checkDaemonSets says why.
		if len(drivers)+len(others) == 0 && !slices.ContainsFunc(e.daemonSets, func(set *appsv1.DaemonSet) bool { return entry.selects(set.Namespace, set.Spec.Template.Labels) }) {
			e.Add(finding.Problem, "selector-misses", "the selector %s matches no pod in namespace %s, so it wraps nothing", entry.text, entry.namespace).
				AddStep(compare, "csi-fence", "doctor", "--print-values")
		}
		if len(others) > 0 {
			e.Add(finding.Problem, "selector-too-wide", "the selector %s also matches %s in namespace %s. Such a pod is not a driver's node pod, so the webhook will refuse to create it again",
				entry.text, verdict.Some("pod", others), entry.namespace).AddStep(compare, "csi-fence", "doctor", "--print-values")
		}
	}
}

func (e *examination) checkDaemonSets() {
	for _, set := range e.daemonSets {
		template := set.Spec.Template
		i := slices.IndexFunc(e.entries, func(entry entry) bool { return entry.selects(set.Namespace, template.Labels) })
		switch injected := sidecarsOf(template.Spec); {
		case !isDriver(template.Spec):
			continue
		case i >= 0:
			if _, err := wantedSidecars(template, e.entries[i].Sidecar); errors.Is(err, inject.ErrWindows) {
				continue
			} else if err != nil {
				e.Add(finding.Problem, "cannot-wrap", "the webhook refuses the pods of DaemonSet %s/%s: %v", set.Namespace, set.Name, err).
					AddStep("Correct that, or remove the driver from the chart's values.")
				continue
			}
			e.checkWebhookPods(set, e.entries[i])
		case len(injected) == 0:
			continue
		case e.image != "" && injected[0].Image != e.image:
			e.Add(finding.Warning, "old-sidecar", "DaemonSet %s/%s has the sidecar %s, and the controller has %s", set.Namespace, set.Name, injected[0].Image, e.image).
				AddStep("Pass the driver's manifest through csi-fence inject again, with the controller's image, and apply it.")
		}
		e.checkRollout(set)
	}
}

func (e *examination) checkWebhookPods(set *appsv1.DaemonSet, entry entry) {
	if account := accountOf(set.Spec.Template.Spec); account != entry.ServiceAccount {
		e.Add(finding.Problem, "cannot-wrap", "the webhook refuses the pods of DaemonSet %s/%s: they run as service account %s, and the chart's values name %s",
			set.Namespace, set.Name, account, entry.ServiceAccount).AddStep("Correct drivers[].serviceAccount, and upgrade the chart.")
		return
	}
	var bare, old []string
	for _, pod := range e.pods {
		if !metav1.IsControlledBy(pod, set) || pod.DeletionTimestamp != nil {
			continue
		}
		wanted, err := wantedSidecars(corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}, entry.Sidecar)
		same := func(a, b corev1.Container) bool { return a.Image == b.Image && slices.Equal(a.Args, b.Args) }
		if sidecars := sidecarsOf(pod.Spec); len(sidecars) == 0 {
			bare = append(bare, pod.Spec.NodeName)
		} else if err != nil || !slices.EqualFunc(sidecars, wanted, same) {
			old = append(old, pod.Spec.NodeName)
		}
	}
	const restart = "Restart it. With a FUSE driver or Longhorn, first read in docs/install.md what that does to its volumes:"
	command := shell.Kubectl(set.Namespace, "rollout", "restart", "daemonset", set.Name)
	if len(bare) > 0 {
		e.Add(finding.Problem, "not-restarted", "the pods of DaemonSet %s/%s have no proxy on %s, because they are older than the chart's entry for them",
			set.Namespace, set.Name, verdict.Some("node", bare)).AddStep(restart, command...)
	}
	if len(old) > 0 {
		e.Add(finding.Warning, "old-sidecar", "the pods of DaemonSet %s/%s do not have the chart's present image or settings on %s",
			set.Namespace, set.Name, verdict.Some("node", old)).AddStep(restart, command...)
	}
}

func (e *examination) checkRollout(set *appsv1.DaemonSet) {
	if !slices.ContainsFunc(set.Spec.Template.Spec.Tolerations, func(t corev1.Toleration) bool {
		return (t.Key == fencing.LostTaint && t.Value == "" || t.Key == "") && (t.Effect == "" || t.Effect == corev1.TaintEffectNoSchedule)
	}) {
		e.Add(finding.Warning, "no-toleration", "DaemonSet %s/%s does not tolerate the taint %s, so its pod can return minutes late to a node that has lost a volume",
			set.Namespace, set.Name, fencing.LostTaint).
			AddStep("Add {key: " + fencing.LostTaint + ", operator: Exists, effect: NoSchedule} to the tolerations in the driver's own settings.")
	}
	strategy := set.Spec.UpdateStrategy
	if rolling := strategy.RollingUpdate; strategy.Type != appsv1.OnDeleteDaemonSetStrategyType && rolling != nil && rolling.MaxSurge != nil &&
		!slices.Contains([]string{"0", "0%"}, rolling.MaxSurge.String()) {
		e.Add(finding.Problem, "surges", "DaemonSet %s/%s starts a new pod beside the old one, and a node can run only one proxy for a driver", set.Namespace, set.Name).
			AddStep("Set maxSurge to 0 in the driver's own settings, or:",
				shell.Kubectl(set.Namespace, "patch", "daemonset", set.Name, "-p", `{"spec":{"updateStrategy":{"rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}}}`)...)
	}
}
