package cli

import (
	"os"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
	s.follow("audit -n db", "not-csi")
	pv, err := s.kube.CoreV1().PersistentVolumes().Get(s.t.Context(), "mysql", metav1.GetOptions{})
	succeed(s.t, err)
	if csi := pv.Spec.CSI; csi == nil || csi.VolumeAttributes["path"] != "/mnt/data" || pv.Spec.NodeAffinity == nil {
		s.t.Errorf("after the advised commands, the PV is %+v", pv.Spec)
	}
	s.expect("audit -n db", exitNo, "1 problem and 0 warnings", "shared by 2 pods")
}
