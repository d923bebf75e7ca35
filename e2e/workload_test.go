//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"testing"

	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/cluster"
)

type podOption func(*core.Pod)

// writerPod returns a pod that keeps a log on the volume. It has the label app=NAME.
func (v *volume) writerPod(name string, options ...podOption) *core.Pod {
	pod := &core.Pod{ObjectMeta: meta.ObjectMeta{Name: name, Labels: map[string]string{"app": name}}, Spec: core.PodSpec{
		AutomountServiceAccountToken: new(false),
		Volumes:                      []core.Volume{hostPath("witness", v.site.Shared("witness"))},
	}}
	for _, option := range append([]podOption{v.written}, options...) {
		option(pod)
	}
	return pod
}

// written adds the volume to a pod, with a container that writes to it.
func (v *volume) written(pod *core.Pod) {
	field := func(name, path string) core.EnvVar {
		return core.EnvVar{Name: name, ValueFrom: &core.EnvVarSource{FieldRef: &core.ObjectFieldSelector{FieldPath: path}}}
	}
	writer := core.Container{
		Name: v.name, Image: cluster.BaseImage,
		Command:      []string{"/testpod", "writer", "--volume=/data", "--witness=/witness/" + v.name},
		Env:          []core.EnvVar{field("POD", "metadata.name"), field("POD_UID", "metadata.uid"), field("NODE", "spec.nodeName")},
		VolumeMounts: []core.VolumeMount{{Name: "witness", MountPath: "/witness"}},
	}
	if v.format == raw {
		writer.VolumeDevices = []core.VolumeDevice{{Name: v.name, DevicePath: "/data"}}
	} else {
		writer.VolumeMounts = append(writer.VolumeMounts, core.VolumeMount{Name: v.name, MountPath: "/data"})
	}
	pod.Spec.Containers = append(pod.Spec.Containers, writer)
	pod.Spec.Volumes = append(pod.Spec.Volumes, core.Volume{Name: v.name, VolumeSource: core.VolumeSource{
		PersistentVolumeClaim: &core.PersistentVolumeClaimVolumeSource{ClaimName: v.name},
	}})
}

func hostPath(name, path string) core.Volume {
	return core.Volume{Name: name, VolumeSource: core.VolumeSource{HostPath: &core.HostPathVolumeSource{Path: path}}}
}

func on(node *cluster.Node) podOption {
	return func(pod *core.Pod) { pod.Spec.NodeName = node.Name }
}

// preferring schedules the pod on the first node while that one takes pods, and otherwise on the second.
func preferring(first, second *cluster.Node) podOption {
	return func(pod *core.Pod) {
		pod.Spec.Affinity = &core.Affinity{NodeAffinity: &core.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution:  &core.NodeSelector{NodeSelectorTerms: []core.NodeSelectorTerm{named(first), named(second)}},
			PreferredDuringSchedulingIgnoredDuringExecution: []core.PreferredSchedulingTerm{{Weight: 100, Preference: named(first)}},
		}}
	}
}

func named(node *cluster.Node) core.NodeSelectorTerm {
	return core.NodeSelectorTerm{MatchExpressions: []core.NodeSelectorRequirement{
		{Key: core.LabelHostname, Operator: core.NodeSelectorOpIn, Values: []string{node.Name}},
	}}
}

func writerFlag(flag string) podOption {
	return func(pod *core.Pod) { pod.Spec.Containers[0].Args = append(pod.Spec.Containers[0].Args, flag) }
}

func grace(seconds int64) podOption {
	return func(pod *core.Pod) { pod.Spec.TerminationGracePeriodSeconds = &seconds }
}

func finalizer(name string) podOption {
	return func(pod *core.Pod) { pod.Finalizers = append(pod.Finalizers, name) }
}

// running replaces the writer with a shell script, which has the volume at /data and the machine's programs.
func running(script string) podOption {
	return func(pod *core.Pod) {
		container := &pod.Spec.Containers[0]
		container.Command = []string{"/usr/bin/sh", "-c", script}
		container.VolumeMounts = append(container.VolumeMounts, core.VolumeMount{Name: "usr", MountPath: "/usr", ReadOnly: true})
		pod.Spec.Volumes = append(pod.Spec.Volumes, hostPath("usr", "/usr"))
	}
}

func (s *site) create(t testing.TB, pod *core.Pod) {
	t.Helper()
	_, err := s.CoreV1().Pods(namespace).Create(t.Context(), pod, meta.CreateOptions{})
	must(t, err)
}

func podTemplate(pod *core.Pod) core.PodTemplateSpec {
	return core.PodTemplateSpec{ObjectMeta: meta.ObjectMeta{Labels: pod.Labels, Finalizers: pod.Finalizers}, Spec: pod.Spec}
}

func (s *site) deploy(t testing.TB, pod *core.Pod, replicas int32, strategy apps.DeploymentStrategyType) {
	t.Helper()
	_, err := s.AppsV1().Deployments(namespace).Create(t.Context(), &apps.Deployment{ObjectMeta: meta.ObjectMeta{Name: pod.Name}, Spec: apps.DeploymentSpec{
		Replicas: &replicas, Strategy: apps.DeploymentStrategy{Type: strategy},
		Selector: &meta.LabelSelector{MatchLabels: pod.Labels}, Template: podTemplate(pod),
	}}, meta.CreateOptions{})
	must(t, err)
}

// deployOne is how a careful user runs a database: one replica, and Recreate.
func (s *site) deployOne(t testing.TB, pod *core.Pod) {
	t.Helper()
	s.deploy(t, pod, 1, apps.RecreateDeploymentStrategyType)
}

func (s *site) deployStateful(t testing.TB, pod *core.Pod) {
	t.Helper()
	_, err := s.AppsV1().StatefulSets(namespace).Create(t.Context(), &apps.StatefulSet{ObjectMeta: meta.ObjectMeta{Name: pod.Name}, Spec: apps.StatefulSetSpec{
		Selector: &meta.LabelSelector{MatchLabels: pod.Labels}, Template: podTemplate(pod),
	}}, meta.CreateOptions{})
	must(t, err)
}

func (s *site) delete(t testing.TB, pod string) {
	t.Helper()
	must(t, s.CoreV1().Pods(namespace).Delete(t.Context(), pod, meta.DeleteOptions{}))
}

func (s *site) forceDelete(t testing.TB, pod string) {
	t.Helper()
	must(t, s.CoreV1().Pods(namespace).Delete(t.Context(), pod, meta.DeleteOptions{GracePeriodSeconds: new(int64(0))}))
}

func (s *site) awaitGone(t testing.TB, pod string) {
	t.Helper()
	eventually(t, pod+" to be gone", func() error {
		found, err := s.CoreV1().Pods(namespace).Get(t.Context(), pod, meta.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		} else if err != nil {
			return err
		}
		return fmt.Errorf("it is %s", found.Status.Phase)
	})
}

// awaitPod returns a pod of the app that is as wanted.
func (s *site) awaitPod(t testing.TB, app, what string, wanted func(core.Pod) bool) core.Pod {
	t.Helper()
	var found core.Pod
	eventually(t, "a pod of "+app+" "+what, func() error {
		pods, err := s.CoreV1().Pods("").List(t.Context(), meta.ListOptions{LabelSelector: "app=" + app})
		if err != nil {
			return err
		}
		var states []string
		for _, found = range pods.Items {
			if wanted(found) {
				return nil
			}
			states = append(states, fmt.Sprintf("%s is %s on %q", found.Name, found.Status.Phase, found.Spec.NodeName))
		}
		return fmt.Errorf("%q", states)
	})
	return found
}

func inPhase(phase core.PodPhase) func(core.Pod) bool {
	return func(pod core.Pod) bool { return pod.Status.Phase == phase }
}

// awaitEvent returns once an Event about the object says all these things.
func (s *site) awaitEvent(t testing.TB, object string, phrases ...string) {
	t.Helper()
	eventually(t, fmt.Sprintf("an Event about %s that says %q", object, phrases), func() error { return s.findEvent(t, object, phrases...) })
}

func (s *site) findEvent(t testing.TB, object string, phrases ...string) error {
	events, err := s.CoreV1().Events("").List(t.Context(), meta.ListOptions{FieldSelector: "involvedObject.name=" + object})
	if err != nil {
		return err
	}
	var messages []string
	for _, event := range events.Items {
		messages = append(messages, event.Reason+": "+event.Message)
	}
	if slices.ContainsFunc(messages, func(message string) bool { return containsAll(message, phrases) }) {
		return nil
	}
	return fmt.Errorf("%s has %q", object, messages)
}

// awaitWaiter returns a pod of the app that has not started, once it has been told which pod holds its volume.
// It chooses the pod anew each time, since the holder is Pending too until kubelet has reported it.
func (s *site) awaitWaiter(t testing.TB, app, holder string) (waiter core.Pod) {
	t.Helper()
	eventually(t, "a pod of "+app+" to be told of "+holder, func() error {
		waiter = s.awaitPod(t, app, "to be waiting", inPhase(core.PodPending))
		return s.findEvent(t, waiter.Name, "held by pod "+namespace+"/"+holder)
	})
	return waiter
}

func (s *site) wantNoRestart(t testing.TB, name string) {
	t.Helper()
	pod, err := s.CoreV1().Pods(namespace).Get(t.Context(), name, meta.GetOptions{})
	must(t, err)
	if restarts(*pod) > 0 {
		t.Errorf("%s was restarted: %+v", name, pod.Status.ContainerStatuses)
	}
}

func restarts(pod core.Pod) (count int32) {
	for _, container := range pod.Status.ContainerStatuses {
		count += container.RestartCount
	}
	return count
}
