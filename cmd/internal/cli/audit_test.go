package cli

import (
	"os"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin"
)

func auditReadsFiles(s *stage) {
	s.t.Setenv("KUBECONFIG", os.DevNull)
	s.play("audit-files")
}

func TestAuditCountsAStatefulSetsClaimsFromItsFirstOrdinal(t *testing.T) {
	const objects = `apiVersion: apps/v1
kind: StatefulSet
metadata: {name: pg}
spec: {ordinals: {start: 5}, volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce]}}]}
---
apiVersion: v1
kind: Pod
metadata: {name: repair}
spec: {volumes: [{name: data, persistentVolumeClaim: {claimName: data-pg-5}}]}
`
	if stdout, stderr, code := pipeThrough(t, objects, "audit -f -"); code != exitNo || !strings.Contains(stdout, "default/data-pg-5 is shared") {
		t.Errorf("exit %d, want the shared claim found:\n%s%s", code, stdout, stderr)
	}
}

func TestAuditDoesNotTakeAClaimWithNoAccessModesForShared(t *testing.T) {
	const claim = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessMode: ReadWriteOnce}}"
	if _, stderr, code := pipeThrough(t, claim, "audit -f -"); code != exitCouldNotTell || !strings.Contains(stderr, "no accessModes") {
		t.Errorf("exit %d and %q, want a refusal that names accessModes", code, stderr)
	}
}

func auditLeadsFromHostPathToTheLocalDriver(s *stage) {
	s.apply("mysql-on-hostpath")
	s.apply("mysql-pods")
	s.play("audit-cluster")
	steps, wayBack := s.advice("audit -n db", "not-csi"), s.advice("audit -n db", "way-back")
	printed := steps[slices.IndexFunc(steps, func(step admin.Step) bool { return step.Command == "kubectl create -f -" })].Manifest

	// With no pod left, audit prints the same PV if the node was noted, and otherwise none.
	succeed(s.t, s.kube.CoreV1().Pods("db").Delete(s.t.Context(), "mysql-1-a", metav1.DeleteOptions{GracePeriodSeconds: new(int64)}))
	s.expectNone("audit -n db", exitNo, []string{"data-node=NODE"}, "kind: PersistentVolume", "delete pv")
	s.take(steps[:2])
	s.expect("audit -n db", exitNo, printed)

	s.take(steps[2:])
	pv, err := s.kube.CoreV1().PersistentVolumes().Get(s.t.Context(), "mysql", metav1.GetOptions{})
	succeed(s.t, err)
	if csi := pv.Spec.CSI; csi == nil || csi.VolumeAttributes["path"] != "/mnt/data" || pv.Spec.NodeAffinity == nil {
		s.t.Errorf("after the advised commands, the PV is %+v", pv.Spec)
	}
	s.expect("audit -n db", exitNo, "1 problem and 0 warnings", "shared by 2 pods")
	s.node("n1", stageDriver)
	s.expect("audit -n db", exitNo, "needs driver local.csi-fence.io, which no node runs")

	s.take(wayBack)
	pv, err = s.kube.CoreV1().PersistentVolumes().Get(s.t.Context(), "mysql", metav1.GetOptions{})
	succeed(s.t, err)
	if pv.Spec.HostPath == nil || pv.Spec.HostPath.Path != "/mnt/data" || pv.Spec.PersistentVolumeReclaimPolicy != "Retain" {
		s.t.Errorf("after the way back, the PV is %+v", pv.Spec)
	}
}
