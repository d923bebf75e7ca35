package cli

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func aWindowsNodeIsALimitAndNoFault(s *stage) {
	s.controller()
	holdOnN1(s, "data")
	s.beat("n1")
	s.beat("n2")
	s.node("win", stageDriver)
	_, err := s.kube.CoreV1().Nodes().Patch(s.t.Context(), "win", types.MergePatchType, []byte(`{"metadata":{"labels":{"kubernetes.io/os":"windows"}}}`), metav1.PatchOptions{})
	succeed(s.t, err)
	_, err = s.kube.CoreV1().Nodes().PatchStatus(s.t.Context(), "win", []byte(`{"status":{"volumesInUse":["kubernetes.io/csi/disk.csi.test^vol-in-use"]}}`))
	succeed(s.t, err)
	s.claim("db/in-use")
	s.claim("db/ntfs", func(_ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) { pv.Spec.CSI.FSType = "NTFS" })
	s.claim("db/share")
	s.createPod("db/iis", "win", "share")
	s.setPhase("db/iis", corev1.PodRunning)
	s.expect("check", 0, "Safe.")
	s.play("windows")

	s.applyFile("../../../deploy/rke2/rbac.yaml")
	s.awaitRights("check --as system:serviceaccount:system-upgrade:system-upgrade")
	s.node("n3", stageDriver)
	s.expect("check", exitNo, "is not wrapped on node n3\n")
}
