package cli

import (
	"os"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func auditReadsFiles(s *stage) {
	s.t.Setenv("KUBECONFIG", os.DevNull)
	s.play("audit-files")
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
