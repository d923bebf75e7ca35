package rigtest

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	// kubeletDeadline is that of every real call.
	kubeletDeadline = 2 * time.Minute
	// shortDeadline is for a call that is expected to wait in vain.
	shortDeadline = time.Second
)

// Pod is a pod with one volume, bound to a node.
type Pod struct {
	Name string
	rig.Mount
	// Kubelet calls the node's proxy, unless a test says otherwise.
	Kubelet rig.Kubelet

	c      *Cluster
	volume *Volume
}

// Pod adds a pod that writes.
func (n *Node) Pod(name string, v *Volume) *Pod { return n.pod(name, v, false) }

// KnownPod adds a pod that writes, and lets the proxy hear of it. Until then, the proxy knows a call's pod by its UID alone.
func (n *Node) KnownPod(name string, v *Volume) *Pod {
	n.c.t.Helper()
	pod := n.Pod(name, v)
	n.Settle()
	return pod
}

// Reader adds a pod whose claim is read-only.
func (n *Node) Reader(name string, v *Volume) *Pod { return n.pod(name, v, true) }

func (n *Node) pod(name string, v *Volume, readOnly bool) *Pod {
	c, uid := n.c, lease.PodUID("uid-"+name)
	c.t.Helper()
	if c.Kube != nil {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: v.Claim, ReadOnly: readOnly}}
		if v.InTree {
			source = corev1.VolumeSource{VsphereVolume: &corev1.VsphereVirtualDiskVolumeSource{VolumePath: v.ID}}
		}
		object, err := c.Kube.CoreV1().Pods(c.Name).Create(c.t.Context(), &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Spec: corev1.PodSpec{
				NodeName: n.Name, Volumes: []corev1.Volume{{Name: "data", VolumeSource: source}},
				Containers: []corev1.Container{{Name: "db", Image: "app", VolumeMounts: []corev1.VolumeMount{{Name: "data", MountPath: "/data"}}}},
			},
		}, metav1.CreateOptions{})
		Must(c.t, err)
		uid = lease.PodUID(object.UID)
	}
	Must(c.t, n.Kubelet.SetRunning(uid, false))
	return &Pod{Name: name, Mount: rig.Mount{Volume: v.Volume, Pod: uid, ReadOnly: readOnly}, Kubelet: n.Kubelet, c: c, volume: v}
}

// Step is one or two of kubelet's calls for a pod.
type Step func(rig.Kubelet, context.Context, rig.Mount) error

// The steps.
var (
	Mount     Step = rig.Kubelet.Mount
	Unmount   Step = rig.Kubelet.Unmount
	Publish   Step = rig.Kubelet.Publish
	Unpublish Step = rig.Kubelet.Unpublish
	Stage     Step = func(k rig.Kubelet, ctx context.Context, m rig.Mount) error { return k.Stage(ctx, m.Volume) }
	Unstage   Step = func(k rig.Kubelet, ctx context.Context, m rig.Mount) error { return k.Unstage(ctx, m.Volume) }
)

// Within takes a step once, with a deadline.
func (p *Pod) Within(deadline time.Duration, step Step) error {
	ctx, cancel := context.WithTimeout(p.c.t.Context(), deadline)
	defer cancel()
	return step(p.Kubelet, ctx, p.Mount)
}

// Do takes a step that has to succeed at the first try.
func (p *Pod) Do(step Step) {
	p.c.t.Helper()
	Must(p.c.t, p.Within(kubeletDeadline, step))
}

// Begin takes a step in the background, and returns a function that waits for its outcome.
func (p *Pod) Begin(step Step) func() error {
	outcome := make(chan error, 1)
	go func() { outcome <- p.Within(kubeletDeadline, step) }()
	return func() error { return <-outcome }
}

// Retry repeats a step until it succeeds, as kubelet does.
func (p *Pod) Retry(step Step) {
	p.c.t.Helper()
	p.until(codes.OK, step)
}

// Refused checks that a step gets this code and these phrases. It fails the test if the step ever succeeds.
func (p *Pod) Refused(step Step, code codes.Code, phrases ...string) {
	p.c.t.Helper()
	p.until(code, step, phrases...)
}

// until lets a slow machine miss a deadline, and gives each try longer than the last.
func (p *Pod) until(code codes.Code, step Step, phrases ...string) {
	p.c.t.Helper()
	deadline := shortDeadline
	if code == codes.OK || code == codes.Unavailable {
		deadline = time.Minute // Neither answer comes sooner for a short one.
	}
	for began := time.Now(); ; deadline = min(2*deadline, time.Minute) {
		answer := status.Convert(p.Within(deadline, step))
		switch {
		case answer.Code() == code && containsAll(answer.Message(), phrases):
			return
		case answer.Code() == codes.OK || time.Since(began) > time.Minute:
			p.c.t.Fatalf("pod %s got %s %q, want %s with %q", p.Name, answer.Code(), answer.Message(), code, phrases)
		}
		time.Sleep(reconcile / 5)
	}
}

// Start mounts the volume, as soon as that is allowed, and runs the pod.
func (p *Pod) Start() *Pod {
	p.c.t.Helper()
	p.Retry(Mount)
	if !p.Mounted() {
		p.c.t.Fatalf("pod %s got OK, and has no mount", p.Name)
	}
	p.SetRunning(true)
	if c := p.c; c.Kube != nil {
		// A pod that stayed Pending would keep its place among those that wait.
		running := []byte(`{"status":{"phase":"Running"}}`)
		_, err := c.Kube.CoreV1().Pods(c.Name).Patch(c.t.Context(), p.Name, types.MergePatchType, running, metav1.PatchOptions{}, "status")
		Must(c.t, err)
	}
	return p
}

// Stop is an ordinary stop of the volume's last pod on its node.
func (p *Pod) Stop() {
	p.c.t.Helper()
	p.SetRunning(false)
	p.Do(Unmount)
	p.Delete()
}

// SetRunning says whether the pod has processes.
func (p *Pod) SetRunning(running bool) {
	p.c.t.Helper()
	Must(p.c.t, p.Kubelet.SetRunning(p.Pod, running))
}

// Delete force-deletes the pod's object, and changes nothing on its node.
func (p *Pod) Delete() {
	p.c.t.Helper()
	if c := p.c; c.Kube != nil {
		Must(c.t, c.Kube.CoreV1().Pods(c.Name).Delete(c.t.Context(), p.Name, *metav1.NewDeleteOptions(0)))
	}
}

// Mounted reports whether the volume is at the pod's target.
func (p *Pod) Mounted() bool { return rig.Linked(p.Kubelet.TargetPath(p.Mount)) }

// AwaitToken returns the volume's record once it names this pod as the writer.
func (p *Pod) AwaitToken() lease.Volume {
	p.c.t.Helper()
	return p.volume.Await("is written by "+p.Name, func(r lease.Volume) bool { return r.Hold != nil && r.Hold.Writer.UID == p.Pod })
}
