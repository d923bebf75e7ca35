package drill

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

const (
	pollEvery = 500 * time.Millisecond
	// podLifetime ends the writers of a drill that was killed.
	podLifetime = 2 * time.Hour
)

func (s *scratch) pods() typedcorev1.PodInterface { return s.Admin.Kube.CoreV1().Pods(s.Namespace) }

func (s *scratch) startWriter(ctx context.Context, step StepName, place *corev1.NodeSelectorRequirement) (*writer, error) {
	w := &writer{name: fmt.Sprint("writer-", len(s.writers)+1), admittedBy: step}
	s.writers = append(s.writers, w)
	return w, s.createPod(ctx, w, place, "write", w.name)
}

// createPod makes a pod that the Pod Security level restricted allows, unless its user is root.
func (s *scratch) createPod(ctx context.Context, w *writer, place *corev1.NodeSelectorRequirement, args ...string) error {
	w.pod = s.name + "-" + w.name
	memory := resource.MustParse("128Mi")
	pod := &corev1.Pod{ObjectMeta: s.meta(w.pod), Spec: corev1.PodSpec{
		RestartPolicy: corev1.RestartPolicyNever, ActiveDeadlineSeconds: new(int64(podLifetime.Seconds())),
		AutomountServiceAccountToken: new(false), ImagePullSecrets: s.PullSecrets, NodeSelector: map[string]string{corev1.LabelOSStable: string(corev1.Linux)},
		SecurityContext: &corev1.PodSecurityContext{
			RunAsUser: &s.User, FSGroup: &s.User, RunAsNonRoot: new(s.User != 0), SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
		Volumes: []corev1.Volume{{Name: "scratch", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: s.name}}}},
		Containers: []corev1.Container{{
			Name: "drill", Image: s.Image, ImagePullPolicy: corev1.PullIfNotPresent, Args: append([]string{"drill-pod"}, args...),
			VolumeMounts:             []corev1.VolumeMount{{Name: "scratch", MountPath: mountPath}},
			TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
			Resources: corev1.ResourceRequirements{
				Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("10m"), corev1.ResourceMemory: resource.MustParse("32Mi")},
				Limits:   corev1.ResourceList{corev1.ResourceMemory: memory},
			},
			SecurityContext: &corev1.SecurityContext{
				AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true), Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			},
		}},
	}}
	if place != nil {
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
			NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchFields: []corev1.NodeSelectorRequirement{*place}}},
		}}}
	}
	_, err := s.pods().Create(ctx, pod, metav1.CreateOptions{})
	return err
}

// livePod fails for a pod that has failed.
func (s *scratch) livePod(ctx context.Context, w *writer) (*corev1.Pod, error) {
	pod, err := s.pods().Get(ctx, w.pod, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	if w.node = pod.Spec.NodeName; pod.Status.Phase != corev1.PodFailed {
		return pod, nil
	}
	why := pod.Status.Message
	for _, container := range pod.Status.ContainerStatuses {
		if ended := container.State.Terminated; ended != nil {
			why += strings.TrimSpace(ended.Message)
		}
	}
	if strings.Contains(why, "permission denied") {
		why += "; --run-as-user names a user that may write to this storage"
	}
	return nil, fmt.Errorf("pod %s failed: %s", w.pod, why)
}

func (s *scratch) lastLine(ctx context.Context, w *writer) ([]byte, error) {
	return s.pods().GetLogs(w.pod, &corev1.PodLogOptions{TailLines: new(int64(1))}).DoRaw(ctx)
}

// observe brings what is known of a writer up to date.
func (s *scratch) observe(ctx context.Context, w *writer) (*corev1.Pod, error) {
	pod, err := s.livePod(ctx, w)
	if err != nil || pod.Status.Phase != corev1.PodRunning {
		return pod, err
	}
	_, err = s.readProgress(ctx, w)
	return pod, err
}

// readProgress finds none before a writer's first line, and just after kubelet has rotated its output.
func (s *scratch) readProgress(ctx context.Context, w *writer) (found bool, err error) {
	line, err := s.lastLine(ctx, w)
	if err != nil {
		return false, fmt.Errorf("read the output of pod %s: %w", w.pod, err)
	}
	numbers, _ := fmt.Sscanf(string(line), progressFormat, &w.acknowledged)
	return numbers == 1, nil
}

// awaitProgress is for a verdict that an outdated count would falsify.
func (s *scratch) awaitProgress(ctx context.Context, w *writer) error {
	return s.await(ctx, w, "to report its writes", func() (bool, error) {
		if pod, err := s.livePod(ctx, w); err != nil || pod.Status.Phase != corev1.PodRunning {
			return false, err
		}
		return s.readProgress(ctx, w)
	})
}

// awaitWrite returns once the writer has synced a write from now on.
func (s *scratch) awaitWrite(ctx context.Context, w *writer) error {
	if _, err := s.observe(ctx, w); err != nil {
		return err
	}
	before := w.acknowledged
	return s.await(ctx, w, "to write", func() (bool, error) {
		_, err := s.observe(ctx, w)
		return w.acknowledged > before+1, err
	})
}

// warnings returns the reason and message of each of a pod's warning Events, oldest first.
func (s *scratch) warnings(ctx context.Context, w *writer) (messages []string) {
	selector := fields.Set{"involvedObject.name": w.pod, "type": corev1.EventTypeWarning}
	if events, err := s.Admin.Kube.CoreV1().Events(s.Namespace).List(ctx, metav1.ListOptions{FieldSelector: selector.String()}); err == nil {
		for _, event := range events.Items {
			messages = append(messages, event.Reason+": "+event.Message)
		}
	}
	return messages
}

var errTimedOut = errors.New("timed out")

func (s *scratch) poll(ctx context.Context, what string, done func() (bool, error)) error {
	err := wait.PollUntilContextTimeout(ctx, pollEvery, s.Patience, true, func(context.Context) (bool, error) { return done() })
	if wait.Interrupted(err) {
		return fmt.Errorf("%w after %s, waiting for %s", errTimedOut, s.Patience, what)
	}
	return err
}

// await says what Kubernetes has against the pod, if the wait is in vain.
func (s *scratch) await(ctx context.Context, w *writer, what string, done func() (bool, error)) error {
	err := s.poll(ctx, "pod "+w.pod+" "+what, done)
	if !errors.Is(err, errTimedOut) {
		return err
	}
	if warnings := s.warnings(ctx, w); len(warnings) > 0 {
		return fmt.Errorf("%w: %s", err, warnings[len(warnings)-1])
	}
	return err
}

func (s *scratch) awaitNode(ctx context.Context, name, what string, done func(*corev1.Node) bool) error {
	return s.poll(ctx, "node "+name+" "+what, func() (bool, error) {
		node, err := s.Admin.Kube.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		return err == nil && done(node), err
	})
}

// stop notes how far the writer has got, since its output goes with its pod, and deletes it.
func (s *scratch) stop(ctx context.Context, w *writer, grace *int64) error {
	_, _ = s.observe(ctx, w) // A pod that was sealed has failed, or is gone.
	return unlessGone(s.pods().Delete(ctx, w.pod, metav1.DeleteOptions{GracePeriodSeconds: grace}))
}

func (s *scratch) stopAll(ctx context.Context) error {
	for _, w := range s.writers {
		_, _ = s.observe(ctx, w) // as in stop
	}
	// Each round deletes again, for a pod whose creation was under way at an interrupt.
	return s.poll(ctx, "the drill's pods to go", func() (bool, error) {
		own := metav1.ListOptions{LabelSelector: drillLabel + "=" + s.name}
		if err := s.pods().DeleteCollection(ctx, metav1.DeleteOptions{}, own); err != nil {
			return false, err
		}
		left, err := s.pods().List(ctx, own)
		return err == nil && len(left.Items) == 0, err
	})
}

func (s *scratch) podsOn(ctx context.Context, node string) ([]corev1.Pod, error) {
	pods, err := s.Admin.Kube.CoreV1().Pods("").List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String()})
	if err != nil {
		return nil, err
	}
	return pods.Items, nil
}
