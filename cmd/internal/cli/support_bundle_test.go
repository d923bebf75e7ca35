package cli

import (
	"os/exec"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/lease"
)

func aSupportBundleHasNothingSecret(s *stage) {
	const secret = "hunter2"
	ctx, create := s.t.Context(), metav1.CreateOptions{}
	s.wrapped("n1")
	s.beat("n1")
	s.claim("db/data-pg", func(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
		pv.Spec.MountOptions, pv.Spec.CSI.VolumeAttributes = []string{"password=" + secret}, map[string]string{"key": secret}
		claim.Annotations = map[string]string{corev1.LastAppliedConfigAnnotation: secret}
	})
	s.hold("db/data-pg", "db/pg-0", "n1")
	climber := lease.VolumeKey{Driver: stageDriver, ID: "../../etc/passwd"}
	change(s, climber.Name(), func(v *lease.Volume) { v.VolumeKey = climber })
	_, err := s.kube.CoreV1().Pods("db").Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "driver", Labels: map[string]string{fencing.WrappedLabel: "true"}},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "driver", Image: "driver", Args: []string{secret}, Env: []corev1.EnvVar{{Name: "KEY", Value: secret}}}}},
	}, create)
	succeed(s.t, err)
	for component, message := range map[string]string{"kubelet": "mount -o password=" + secret + " failed", "csi-fence": "the volume was released"} {
		_, err = s.kube.CoreV1().Events("db").Create(ctx, &corev1.Event{
			ObjectMeta: metav1.ObjectMeta{Name: component}, InvolvedObject: corev1.ObjectReference{Namespace: "db", Name: "pg-0"},
			Source: corev1.EventSource{Component: component}, Message: message,
		}, create)
		succeed(s.t, err)
	}

	path := filepath.Join(s.t.TempDir(), "bundle.tar.gz")
	s.expect("support-bundle -f "+path, 0, "Wrote")
	s.expect("support-bundle -f "+path, 1, "file exists")
	output, err := exec.CommandContext(ctx, "tar", "-xzvOf", path).CombinedOutput()
	succeed(s.t, err)
	s.requirePhrases(string(output), "records/volumes/db_data-pg_volume-", "records/volumes/etc_passwd_volume-", "records/nodes/n1_",
		`"verdict": "protected"`, "no-controller", "the volume was released", `"kubernetes": "v1.`)
	if strings.Contains(string(output), secret) {
		s.t.Errorf("%q is in:\n%s", secret, output)
	}
}
