package cli

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-fence/csi-fence/lease"
)

func explainSaysWhyAPodDoesNotStart(s *stage) {
	s.wrapped("n1", "n2", "n3")
	s.unreachable("n3")
	s.apply("pending")
	for _, claim := range []string{"db/standby", "db/rollout", "db/stranded", "db/handover"} {
		s.claim(claim)
	}
	s.createPod("db/mysql-0", "n1", "standby")
	s.createPod("db/mysql-1", "n2", "standby")
	for _, pod := range []string{"mysql-0", "mysql-1"} {
		const owned = `{"metadata":{"ownerReferences":[{"apiVersion":"apps/v1","kind":"StatefulSet","name":"mysql","uid":"mysql","controller":true}]}}`
		_, err := s.kube.CoreV1().Pods("db").Patch(s.t.Context(), pod, types.MergePatchType, []byte(owned), metav1.PatchOptions{})
		succeed(s.t, err)
	}
	s.hold("db/standby", "db/mysql-0", "n1")
	s.waitOnN2("db/standby", "db/mysql-1")
	s.hold("db/rollout", "db/pg-old-x", "n1")
	s.createPod("db/mongo-0", "n3", "stranded")
	s.createPod("db/mongo-1", "n1", "stranded")
	s.hold("db/stranded", "db/mongo-0", "n3")
	s.createPod("db/redis-0", "n1", "handover")
	s.hold("db/handover", "db/redis-deleted", "n2")
	s.note("n2", lease.Note{Kind: lease.NoteReleasing, Volume: subjectOf("db/handover").Name(), Since: ago(time.Minute), Detail: "the driver has not answered"})
	s.claim("db/pinned", func(_ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
		onN1 := []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{"n1"}}}
		pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: onN1}}}}
	})
	s.createPod("db/misplaced", "n2", "pinned")
	s.claim("db/disk", func(_ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
		pv.Spec.CSI.Driver, pv.Spec.CSI.VolumeAttributes = "local.csi-fence.io", map[string]string{"path": "/mnt/disk 1"}
	})
	s.node("n4", "local.csi-fence.io")
	s.createPod("db/no-disk", "n4", "disk")
	s.createPod("db/nowhere", "", "missing")
	s.play("explain-pending")

	s.follow("explain pg-new-x -n db", "rolling-update")
	deployment, err := s.kube.AppsV1().Deployments("db").Get(s.t.Context(), "pg", metav1.GetOptions{})
	succeed(s.t, err)
	if got := deployment.Spec.Strategy.Type; got != "Recreate" {
		s.t.Errorf("after the advised command, the strategy is %s", got)
	}
}

func explainSaysWhyAPodDoesNotGo(s *stage) {
	s.wrapped("n1", "n3")
	s.unreachable("n3")
	s.apply("terminating")
	s.claim("db/done")
	s.claim("db/cut-off")
	s.hold("db/cut-off", "db/cut-off", "n3")
	s.claim("db/on-host", onHostPath)
	s.claim("db/hung")
	s.hold("db/hung", "db/hung", "n1")
	s.play("explain-terminating")

	// The API server dates a deletion by the real clock.
	hung, err := s.kube.CoreV1().Pods("db").Get(s.t.Context(), "hung", metav1.GetOptions{})
	succeed(s.t, err)
	later := hung.DeletionTimestamp.Add(3 * time.Minute)
	s.proxy("n1", func(n *lease.Node) { n.RenewedAt = later })
	wallClock = func() time.Time { return later }
	s.expect("explain hung -n db", 0, "grace period ended 3m ago", "csi-fence release hung -n db --fencing-token "+stageToken.String())
	wallClock = func() time.Time { return stageTime }

	s.follow("explain done -n db", "finalizer")
	if s.hasPod("db/done") {
		s.t.Error("the pod outlived the advised command")
	}
}

func explainLeadsOutOfADamagedRecord(s *stage) {
	s.wrapped("n1")
	s.claim("db/data")
	s.createPod("db/pg-1", "n1", "data")
	s.damage(s.hold("db/data", "db/pg-0", "n1").Name())
	s.play("explain-damaged")
	s.follow("explain pg-1 -n db", "damaged")
	if v := s.volume("db/data"); v.Revision != "" {
		s.t.Errorf("the record outlived the advised commands: %+v", v)
	}
}
