package cli

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/yaml"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

const (
	stageDriver = "disk.csi.test"
	stageToken  = lease.Token(1773478548000)
)

var (
	stageNamespaces = []string{"db", "web"}
	stageResources  = []string{
		"pods.v1.", "events.v1.", "persistentvolumeclaims.v1.", "persistentvolumes.v1.", "nodes.v1.",
		"storageclasses.v1.storage.k8s.io", "csinodes.v1.storage.k8s.io", "volumeattachments.v1.storage.k8s.io",
		"deployments.v1.apps", "replicasets.v1.apps", "statefulsets.v1.apps", "daemonsets.v1.apps", "jobs.v1.batch", "cronjobs.v1.batch",
	}
)

func (s *stage) clear() {
	ctx, client := s.t.Context(), dynamic.NewForConfigOrDie(s.config)
	for _, name := range stageNamespaces {
		_, err := s.kube.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
		if !apierrors.IsAlreadyExists(err) {
			succeed(s.t, err)
		}
	}
	for _, name := range stageResources {
		resource, _ := schema.ParseResourceArg(name)
		objects, err := client.Resource(*resource).List(ctx, metav1.ListOptions{})
		succeed(s.t, err)
		for _, object := range objects.Items {
			in := client.Resource(*resource).Namespace(object.GetNamespace())
			if len(object.GetFinalizers()) > 0 {
				_, err = in.Patch(ctx, object.GetName(), types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
				succeed(s.t, err)
			}
			now := metav1.DeleteOptions{GracePeriodSeconds: new(int64), PropagationPolicy: new(metav1.DeletePropagationBackground)}
			if err := in.Delete(ctx, object.GetName(), now); !apierrors.IsNotFound(err) {
				succeed(s.t, err)
			}
		}
	}
	if err := s.kube.CoordinationV1().Leases(leasetest.Namespace).Delete(ctx, electionLease, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
		succeed(s.t, err)
	}
	for _, r := range s.records() {
		revision, err := s.store.Swap(ctx, lease.Record{Name: r.Name, Revision: r.Revision})
		succeed(s.t, err)
		succeed(s.t, s.store.Delete(ctx, r.Name, revision))
	}
}

func (s *stage) records() (all []lease.Record) {
	for _, kind := range []lease.Kind{lease.KindVolume, lease.KindNode, lease.KindCluster} {
		records, err := s.store.List(s.t.Context(), lease.Filter{Kind: kind})
		succeed(s.t, err)
		all = append(all, records...)
	}
	return all
}

func (s *stage) apply(scene string) { s.applyFile(filepath.Join("testdata", "scenes", scene+".yaml")) }

// applyFile creates objects with their status, and deletes those marked as being deleted.
func (s *stage) applyFile(path string) {
	s.t.Helper()
	text, err := os.ReadFile(path)
	succeed(s.t, err)
	ctx, client := s.t.Context(), dynamic.NewForConfigOrDie(s.config)
	for document := range strings.SplitSeq(string(text), "\n---\n") {
		var object unstructured.Unstructured
		succeed(s.t, yaml.Unmarshal([]byte(document), &object))
		resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
		in := client.Resource(resource).Namespace(object.GetNamespace())
		created, err := in.Create(ctx, &object, metav1.CreateOptions{FieldValidation: metav1.FieldValidationStrict})
		if apierrors.IsAlreadyExists(err) && strings.HasPrefix(object.GetAPIVersion(), "rbac") {
			continue
		}
		succeed(s.t, err)
		if status, set := object.Object["status"]; set {
			created.Object["status"] = status
			_, err = in.UpdateStatus(ctx, created, metav1.UpdateOptions{})
			succeed(s.t, err)
		}
		if object.GetDeletionTimestamp() != nil {
			succeed(s.t, in.Delete(ctx, object.GetName(), metav1.DeleteOptions{}))
		}
	}
}

// node adds a Ready node that runs the drivers.
func (s *stage) node(name string, drivers ...string) {
	object := metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelHostname: name}}
	ready := corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}}
	_, err := s.kube.CoreV1().Nodes().Create(s.t.Context(), &corev1.Node{ObjectMeta: object, Status: ready}, metav1.CreateOptions{})
	succeed(s.t, err)
	csiNode := &storagev1.CSINode{ObjectMeta: object}
	for _, driver := range drivers {
		csiNode.Spec.Drivers = append(csiNode.Spec.Drivers, storagev1.CSINodeDriver{Name: driver, NodeID: name})
	}
	_, err = s.kube.StorageV1().CSINodes().Create(s.t.Context(), csiNode, metav1.CreateOptions{})
	succeed(s.t, err)
}

func proxyKey(node string) lease.NodeKey {
	return lease.NodeKey{Driver: stageDriver, Node: node, Journal: lease.JournalID("journal-" + node)}
}

// wrapped adds nodes whose proxies enforce, and sent a heartbeat just now.
func (s *stage) wrapped(nodes ...string) {
	for _, node := range nodes {
		s.node(node, stageDriver)
		s.proxy(node, func(n *lease.Node) { *n = freshProxy(proxyKey(node)) })
	}
}

func freshProxy(key lease.NodeKey) lease.Node {
	return lease.Node{
		NodeKey: key, Beat: 1, Interval: 12 * time.Second, RenewedAt: ago(4 * time.Second), Version: "v0.1.0",
		Mode: lease.ModeEnforce, DefaultMode: lease.ModeEnforce,
	}
}

// startProxy adds a further proxy to a node, and keeps its heartbeat moving.
func (s *stage) startProxy(key lease.NodeKey) {
	change(s, key.Name(), func(n *lease.Node) { *n = freshProxy(key) })
	s.beatAs(key)
}

func change[V lease.Value](s *stage, name lease.Name, edit func(*V)) V {
	s.t.Helper()
	v, err := lease.Update(s.t.Context(), s.store, name, func(v *V) error { edit(v); return nil })
	succeed(s.t, err)
	return v
}

func (s *stage) proxy(node string, edit func(*lease.Node)) { change(s, proxyKey(node).Name(), edit) }

func (s *stage) note(node string, note lease.Note) {
	s.proxy(node, func(n *lease.Node) { n.Notes = append(n.Notes, note) })
}

// silence makes a proxy one whose heartbeat stopped a while ago, and is soon seen to stand still.
func (s *stage) silence(node string) {
	s.proxy(node, func(n *lease.Node) { n.RenewedAt, n.Interval = ago(7*time.Minute), 50*time.Millisecond })
}

// beat renews a proxy's record until the scene ends or stop is called. Each heartbeat follows the cluster's record.
func (s *stage) beat(node string, also ...func(context.Context, *lease.Node) error) (stop func()) {
	return s.beatAs(proxyKey(node), also...)
}

func (s *stage) beatAs(key lease.NodeKey, also ...func(context.Context, *lease.Node) error) (stop func()) {
	ctx, cancel := context.WithCancel(s.t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
			// A write that is cancelled could land in the next scene.
			ctx := context.WithoutCancel(ctx)
			_, err := lease.Update(ctx, s.store, key.Name(), func(n *lease.Node) (err error) {
				n.Beat++
				for _, step := range also {
					err = errors.Join(err, step(ctx, n))
				}
				return err
			})
			if err != nil {
				s.t.Errorf("heartbeat of %s: %v", key.Node, err)
			}
		}
	})
	stop = func() { cancel(); running.Wait() }
	s.t.Cleanup(stop)
	return stop
}

func refOf(text string) lease.Ref {
	namespace, name, _ := strings.Cut(text, "/")
	return lease.Ref{Namespace: namespace, Name: name}
}

func subjectOf(claim string) lease.Subject {
	ref := refOf(claim)
	return lease.Subject{VolumeKey: lease.VolumeKey{Driver: stageDriver, ID: "vol-" + ref.Name}, PV: "pv-" + ref.Name, Claim: ref}
}

// claim adds a bound ReadWriteOnce claim of the stage's driver.
func (s *stage) claim(name string, edits ...func(*corev1.PersistentVolumeClaim, *corev1.PersistentVolume)) {
	subject := subjectOf(name)
	size, modes := corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("10Gi")}, []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: subject.Claim.Namespace, Name: subject.Claim.Name},
		Spec:       corev1.PersistentVolumeClaimSpec{AccessModes: modes, VolumeName: subject.PV, Resources: corev1.VolumeResourceRequirements{Requests: size}},
	}
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: subject.PV}, Spec: corev1.PersistentVolumeSpec{
		AccessModes: modes, Capacity: size, ClaimRef: &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name},
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: stageDriver, VolumeHandle: subject.ID}},
	}}
	for _, edit := range edits {
		edit(claim, pv)
	}
	_, err := s.kube.CoreV1().PersistentVolumes().Create(s.t.Context(), pv, metav1.CreateOptions{})
	succeed(s.t, err)
	_, err = s.kube.CoreV1().PersistentVolumeClaims(claim.Namespace).Create(s.t.Context(), claim, metav1.CreateOptions{})
	succeed(s.t, err)
}

func annotatePV(key, value string) func(*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	return func(_ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
		metav1.SetMetaDataAnnotation(&pv.ObjectMeta, key, value)
	}
}

// pod returns a pod as a record names it, with its real UID if the scene has it.
func (s *stage) pod(name string) lease.Pod {
	ref := refOf(name)
	pod, err := s.kube.CoreV1().Pods(ref.Namespace).Get(s.t.Context(), ref.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return lease.Pod{Ref: ref, UID: lease.PodUID("uid-" + ref.Name)}
	}
	succeed(s.t, err)
	return lease.Pod{Ref: ref, UID: lease.PodUID(pod.UID)}
}

// hold gives a claim's volume to a pod on a node, with stageToken.
func (s *stage) hold(claim, pod, node string, edits ...func(*lease.Volume)) lease.Volume {
	subject, writer := subjectOf(claim), s.pod(pod)
	return change(s, subject.Name(), func(v *lease.Volume) {
		v.Subject, v.Token = subject, stageToken
		v.Hold = &lease.Hold{
			Node: node, Journal: proxyKey(node).Journal, Since: ago(4*time.Minute + 12*time.Second), Writer: writer,
			Policy: lease.Policy{Scope: lease.ScopePod, Failover: lease.FailoverManual},
		}
		for _, edit := range edits {
			edit(v)
		}
	})
}

func (s *stage) waitOnN2(claim, pod string) {
	s.note("n2", lease.Note{Kind: lease.NoteWaiting, Volume: subjectOf(claim).Name(), Pod: s.pod(pod), Since: ago(95 * time.Second)})
}

func (s *stage) volume(claim string) lease.Volume {
	v, err := lease.Get[lease.Volume](s.t.Context(), s.store, subjectOf(claim).Name())
	succeed(s.t, err)
	return v
}

// damage clears a record's holder, as someone would who hopes to free the volume by hand.
func (s *stage) damage(name lease.Name) {
	r, err := s.store.Get(s.t.Context(), name)
	succeed(s.t, err)
	r.Holder = ""
	_, err = s.store.Swap(s.t.Context(), r)
	succeed(s.t, err)
}

// createPod adds a pod with claims on a node.
func (s *stage) createPod(name, node string, claims ...string) {
	s.createUser(name, node, false, claims)
}

func (s *stage) createReader(name, node string, claims ...string) {
	s.createUser(name, node, true, claims)
}

func (s *stage) createUser(name, node string, readOnly bool, claims []string) {
	ref := refOf(name)
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: ref.Namespace, Name: ref.Name},
		Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: "main", Image: "app"}}},
	}
	for _, claim := range claims {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim, ReadOnly: readOnly}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim, VolumeSource: source})
		pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: claim, MountPath: "/" + claim})
	}
	_, err := s.kube.CoreV1().Pods(ref.Namespace).Create(s.t.Context(), pod, metav1.CreateOptions{})
	succeed(s.t, err)
}

func (s *stage) hasPod(name string) bool { return !strings.HasPrefix(string(s.pod(name).UID), "uid-") }

// unreachable makes a node one that Kubernetes has lost touch with, and whose proxy is silent.
func (s *stage) unreachable(node string) {
	s.silence(node)
	_, err := s.kube.CoreV1().Nodes().PatchStatus(s.t.Context(), node, []byte(`{"status":{"conditions":[{"type":"Ready","status":"Unknown"}]}}`))
	succeed(s.t, err)
}

var lostTaint = corev1.Taint{Key: fencing.LostTaint, Effect: corev1.TaintEffectNoSchedule}

func (s *stage) taint(name string, taint corev1.Taint) {
	node, err := s.kube.CoreV1().Nodes().Get(s.t.Context(), name, metav1.GetOptions{})
	succeed(s.t, err)
	node.Spec.Taints = append(node.Spec.Taints, taint)
	_, err = s.kube.CoreV1().Nodes().Update(s.t.Context(), node, metav1.UpdateOptions{})
	succeed(s.t, err)
}

func (s *stage) isTainted(node string) bool {
	got, err := s.kube.CoreV1().Nodes().Get(s.t.Context(), node, metav1.GetOptions{})
	succeed(s.t, err)
	return slices.ContainsFunc(got.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == fencing.LostTaint })
}
