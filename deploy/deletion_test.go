package deploy_test

import (
	"os/exec"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/kube"
)

func wantRefusal(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Errorf("got %v, want a refusal with %q", err, phrase)
	}
}

func (c cluster) testDeletingTheModeOrder(t *testing.T) {
	ctx, leases, dryRun := t.Context(), c.CoordinationV1().Leases(namespace), metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}}
	store := must(kube.New(c.config, namespace))
	order := func(settings lease.Cluster) lease.Revision {
		settings.Revision = must(store.Get(ctx, lease.ClusterName)).Revision
		return must(lease.Put(ctx, store, settings)).Revision
	}
	order(lease.Cluster{Mode: lease.ModeObserve})
	must(0, leases.Delete(ctx, "cluster", dryRun))

	order(lease.Cluster{DriverModes: map[string]lease.Mode{"disk": lease.ModeEnforce}})
	wantRefusal(t, leases.Delete(ctx, "cluster", dryRun), "mode default")
	revision := order(lease.Cluster{Mode: lease.ModeEnforce})
	wantRefusal(t, leases.DeleteCollection(ctx, dryRun, metav1.ListOptions{}), "mode default")
	if err := store.Delete(ctx, lease.ClusterName, revision); err != nil {
		t.Errorf("cleanup could not delete it: %v", err)
	}

	order(lease.Cluster{Mode: lease.ModeEnforce})
	_, advice, _ := strings.Cut(leases.Delete(ctx, "cluster", dryRun).Error(), "`kubectl ")
	must(exec.Command("kubectl", append(strings.Fields(strings.Trim(advice, "`")), "--kubeconfig", c.kubeconfig, "--cache-dir", t.TempDir())...).Output())
	must(0, leases.Delete(ctx, "cluster", metav1.DeleteOptions{}))
}

// testDeletingTheNamespace leaves the chart uninstalled.
func (c cluster) testDeletingTheNamespace(t *testing.T) {
	ctx, namespaces, dryRun := t.Context(), c.CoreV1().Namespaces(), metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}}
	wantRefusal(t, namespaces.Delete(ctx, namespace, dryRun), "helm uninstall csi-fence -n "+namespace)
	must(0, namespaces.Delete(ctx, "storage", dryRun))

	c.helm(t, "uninstall", "csi-fence", "--no-hooks")
	if err := namespaces.Delete(ctx, namespace, metav1.DeleteOptions{}); err != nil {
		t.Fatalf("a script cannot delete the namespace right after helm uninstall: %v", err)
	}
	output, err := exec.Command("helm", "install", "csi-fence", "chart", image, "-n", namespace, "--kubeconfig", c.kubeconfig).CombinedOutput()
	if err == nil || !strings.Contains(string(output), "csi-fence restore-namespace --lease-namespace "+namespace) {
		t.Errorf("installing into the deleted namespace: %v\n%s", err, output)
	}
}

func (c cluster) testRemovingTheLocalDriver(t *testing.T) {
	pv := must(c.CoreV1().PersistentVolumes().Create(t.Context(), &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "moved"}, Spec: corev1.PersistentVolumeSpec{
		AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}, Capacity: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: "local.csi-fence.io", VolumeHandle: "moved"}},
	}}, create))
	turnOff := []string{"upgrade", "csi-fence", "chart", "--reuse-values", "--set=localDriver.enabled=false", "--dry-run=server"}
	output, err := exec.Command("helm", append(turnOff, "-n", namespace, "--kubeconfig", c.kubeconfig)...).CombinedOutput()
	if err == nil || !strings.Contains(string(output), "PV moved still uses the local driver") {
		t.Errorf("got %v: %.500s", err, output)
	}
	pv.Finalizers = nil
	must(c.CoreV1().PersistentVolumes().Update(t.Context(), pv, metav1.UpdateOptions{}))
	must(0, c.CoreV1().PersistentVolumes().Delete(t.Context(), pv.Name, metav1.DeleteOptions{}))
	c.helm(t, turnOff...)
}
