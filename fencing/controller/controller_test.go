package controller_test

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/controller"
	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/kube"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

const namespace = "default"

// site is a real API server. The tests play kubelet and proxy on it, each on a node of its own.
type site struct {
	*testing.T
	client kubernetes.Interface
	store  lease.Store
}

func (s site) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s site) startController() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := controller.Run(ctx, controller.Config{
			Store: s.store, Kubernetes: s.client, Namespace: leasetest.Namespace, TrustOutOfService: true, TrustNodeDeletion: true,
			Log: slog.New(slog.NewTextHandler(s.Output(), nil)),
		}); err != nil {
			s.Error(err)
		}
	})
	stop = func() { cancel(); running.Wait() }
	s.Cleanup(stop)
	return stop
}

// workload makes a silent node, and on it a pod with an attached volume, all of one name.
func (s site) workload(name string, failover lease.Failover, promise *lease.Promise) (lease.Volume, lease.Node) {
	ctx, named, create := s.Context(), metav1.ObjectMeta{Name: name}, metav1.CreateOptions{}
	_, err := s.client.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: named, Status: corev1.NodeStatus{
		Conditions:   []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionUnknown}},
		VolumesInUse: []corev1.UniqueVolumeName{corev1.UniqueVolumeName("kubernetes.io/csi/d^" + name), "kubernetes.io/csi/d^another"},
	}}, create)
	s.must(err)
	_, err = s.client.CoreV1().PersistentVolumes().Create(ctx, &corev1.PersistentVolume{ObjectMeta: named, Spec: corev1.PersistentVolumeSpec{
		Capacity: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: "d", VolumeHandle: name}},
	}}, create)
	s.must(err)
	_, err = s.client.StorageV1().VolumeAttachments().Create(ctx, &storagev1.VolumeAttachment{ObjectMeta: named, Spec: storagev1.VolumeAttachmentSpec{
		Attacher: "d", NodeName: name, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &name},
	}}, create)
	s.must(err)
	pod, err := s.client.CoreV1().Pods(namespace).Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Finalizers: []string{"operator.example/keep"}},
		Spec: corev1.PodSpec{NodeName: name, Containers: []corev1.Container{{
			Name: "db", Image: "db", VolumeMounts: []corev1.VolumeMount{{Name: "data", MountPath: "/data"}},
		}}, Volumes: []corev1.Volume{{
			Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}},
		}}},
	}, create)
	s.must(err)

	ref := lease.Ref{Namespace: namespace, Name: name}
	v, err := lease.Put(ctx, s.store, lease.Volume{
		Subject: lease.Subject{VolumeKey: lease.VolumeKey{Driver: "d", ID: name}, PV: name, Claim: ref}, Token: 5,
		Hold: &lease.Hold{Node: name, Journal: lease.JournalID(name), Policy: lease.Policy{Scope: lease.ScopePod, Failover: failover},
			Writer: lease.Pod{Ref: ref, UID: lease.PodUID(pod.UID)}},
	})
	s.must(err)
	n, err := lease.Put(ctx, s.store, lease.Node{NodeKey: v.HolderKey(), Beat: 1, Interval: 100 * time.Millisecond, Mode: lease.ModeEnforce, Promise: promise})
	s.must(err)
	return v, n
}

// beat plays a healthy proxy, until the test ends.
func (s site) beat(node string) {
	ctx := s.Context()
	var beating sync.WaitGroup
	beating.Go(func() {
		key := lease.NodeKey{Driver: "d", Node: node, Journal: lease.JournalID(node)}
		for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			// One that fails is followed by the next.
			_, _ = lease.Update(ctx, s.store, key.Name(), func(n *lease.Node) error {
				n.NodeKey, n.Beat, n.Interval, n.Mode = key, n.Beat+1, 2*time.Second, lease.ModeEnforce
				return nil
			})
		}
	})
	s.Cleanup(beating.Wait)
}

func (s site) awaitEvent(reason, object string) {
	s.Helper()
	leasetest.Eventually(s, object+" has an Event "+reason, func() bool {
		events, err := s.client.CoreV1().Events(namespace).List(s.Context(), metav1.ListOptions{FieldSelector: "reason=" + reason + ",involvedObject.name=" + object})
		return err == nil && len(events.Items) > 0
	})
}

// letTimePass waits until a longer promise that begins now has run out. By then the controller has seen all that came before.
func (s site) letTimePass(witness string) {
	v, _ := s.workload(witness, lease.FailoverAuto, &lease.Promise{SelfFenceAfter: 2 * time.Second})
	s.awaitRelease(v, lease.EvidencePromiseRanOut)
	s.awaitMove(witness)
}

func (s site) record(v lease.Volume) lease.Volume {
	v, err := lease.Get[lease.Volume](s.Context(), s.store, v.Name())
	s.must(err)
	return v
}

func (s site) node(name string) *corev1.Node {
	node, err := s.client.CoreV1().Nodes().Get(s.Context(), name, metav1.GetOptions{})
	s.must(err)
	return node
}

func (s site) tainted(name string) bool {
	return slices.ContainsFunc(s.node(name).Spec.Taints, func(t corev1.Taint) bool { return t.Key == fencing.LostTaint })
}

func (s site) pod(name string) *corev1.Pod {
	pod, err := s.client.CoreV1().Pods(namespace).Get(s.Context(), name, metav1.GetOptions{})
	s.must(err)
	return pod
}

func (s site) awaitRelease(v lease.Volume, evidence lease.Evidence) {
	s.Helper()
	leasetest.Eventually(s, "the volume is released", func() bool { return s.record(v).Hold == nil })
	if got := s.record(v).LastRelease; got.Evidence != evidence || got.Token != v.Token {
		s.Fatalf("released as %+v", got)
	}
	s.awaitEvent("FenceReleased", v.ID)
}

func (s site) awaitMove(name string) {
	s.Helper()
	leasetest.Eventually(s, "the attachment is gone", func() bool {
		_, err := s.client.StorageV1().VolumeAttachments().Get(s.Context(), name, metav1.GetOptions{})
		return apierrors.IsNotFound(err)
	})
	pod, inUse := s.pod(name), s.node(name).Status.VolumesInUse
	if !s.tainted(name) || pod.Status.Phase != corev1.PodFailed || pod.DeletionTimestamp == nil || len(pod.Finalizers) != 1 || len(inUse) != 1 {
		s.Fatalf("detached with tainted=%v, pod %s %+v, in use %v", s.tainted(name), pod.Status.Phase, pod.ObjectMeta, inUse)
	}
}

func TestController(t *testing.T) {
	config := leasetest.StartAPIServer(t, nil).Config
	store, err := kube.New(config, leasetest.Namespace)
	root := site{T: t, client: kubernetes.NewForConfigOrDie(config), store: store}
	root.must(err)
	on := func(t *testing.T) site { return site{T: t, client: root.client, store: store} }
	promise := &lease.Promise{SelfFenceAfter: time.Second}

	t.Run("an operator's release moves the workload with no controller", func(t *testing.T) {
		s := on(t)
		v, _ := s.workload("by-hand", lease.FailoverManual, nil)
		v, err := lease.Put(t.Context(), store, v.Released(lease.Grounds{Evidence: lease.EvidenceOperator}, time.Now()))
		s.must(err)
		for range 2 {
			s.must(controller.MoveWorkloads(t.Context(), s.client, store, "by-hand", []lease.Volume{v}))
		}
		s.awaitRelease(v, lease.EvidenceOperator)
		s.awaitMove("by-hand")
	})

	// From here on the leader has once changed, and one controller stands by.
	stopFirst := root.startController()
	leasetest.Eventually(t, "the first controller leads", func() bool { return !root.tainted("by-hand") })
	root.startController()
	root.startController()
	stopFirst()

	t.Run("nothing is taken until another node works", func(t *testing.T) {
		s := on(t)
		v, _ := s.workload("alone", lease.FailoverAuto, &lease.Promise{SelfFenceAfter: time.Second, WatchdogTimeout: time.Second})
		s.awaitEvent("FenceCannotMove", "alone")
		if s.record(v).Hold == nil || s.tainted("alone") {
			t.Fatal("the volume was taken with nowhere to go")
		}
		root.beat("healthy")
		s.awaitRelease(v, lease.EvidencePromiseRanOut)
	})
	untouched, _ := root.workload("untouched", lease.FailoverManual, promise)

	t.Run("evidence", func(t *testing.T) {
		t.Run("a promise that runs out moves the workload, and the taint goes when the node has unmounted", func(t *testing.T) {
			t.Parallel()
			s := on(t)
			v, n := s.workload("promised", lease.FailoverAuto, promise)
			s.awaitRelease(v, lease.EvidencePromiseRanOut)
			s.awaitMove("promised")
			_, err := lease.Update(t.Context(), store, n.Name(), func(n *lease.Node) error {
				if !n.Fenced {
					t.Error("released with the node not fenced")
				}
				n.Epoch, n.Beat, n.Fenced, n.Promise, n.Lost = n.Epoch+1, n.Beat+1, false, nil, nil
				return nil
			})
			s.must(err)
			leasetest.Eventually(t, "the taint is lifted", func() bool { return !s.tainted("promised") })
		})
		t.Run("the out-of-service taint", func(t *testing.T) {
			t.Parallel()
			s := on(t)
			v, _ := s.workload("declared", lease.FailoverManual, nil)
			node := s.node("declared")
			node.Spec.Taints = append(node.Spec.Taints, corev1.Taint{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute})
			_, err := s.client.CoreV1().Nodes().Update(t.Context(), node, metav1.UpdateOptions{})
			s.must(err)
			s.awaitRelease(v, lease.EvidenceDeclaredDead)
			s.awaitMove("declared")
		})
		t.Run("a Node deleted after it fell silent", func(t *testing.T) {
			t.Parallel()
			s := on(t)
			v, _ := s.workload("deleted", lease.FailoverManual, nil)
			s.letTimePass("witness")
			s.must(s.client.CoreV1().Nodes().Delete(t.Context(), "deleted", metav1.DeleteOptions{}))
			s.awaitRelease(v, lease.EvidenceNodeDeleted)
		})
		t.Run("a Node deleted while kubelet says that it is not ready", func(t *testing.T) {
			t.Parallel()
			s := on(t)
			v, _ := s.workload("shut-down", lease.FailoverManual, nil)
			node := s.node("shut-down")
			node.Status.Conditions[0].Status = corev1.ConditionFalse
			_, err := s.client.CoreV1().Nodes().UpdateStatus(t.Context(), node, metav1.UpdateOptions{})
			s.must(err)
			s.letTimePass("second-witness")
			s.must(s.client.CoreV1().Nodes().Delete(t.Context(), "shut-down", metav1.DeleteOptions{}))
			s.awaitRelease(v, lease.EvidenceNodeDeleted)
		})
		t.Run("a maintenance window ends by the controller's clock", func(t *testing.T) {
			t.Parallel()
			_, err := lease.Update(t.Context(), store, lease.ClusterName, func(c *lease.Cluster) error {
				c.Maintenance = &lease.Maintenance{ID: "w", Since: time.Now().Add(time.Hour), For: time.Second}
				return nil
			})
			on(t).must(err)
			leasetest.Eventually(t, "the window closes", func() bool {
				c, err := lease.Get[lease.Cluster](t.Context(), store, lease.ClusterName)
				return err == nil && c.Maintenance == nil
			})
		})
	})

	if got := root.record(untouched); got.Revision != untouched.Revision || root.pod("untouched").DeletionTimestamp != nil || root.tainted("untouched") {
		t.Fatalf("silence alone moved a manual volume: %+v", got)
	}
}
