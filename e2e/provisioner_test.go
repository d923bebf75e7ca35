//go:build e2e

package e2e

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/testdriver"
)

// newClass makes a StorageClass, and plays its provisioner. Its disks detach with this fault, and are never deleted.
func (s *site) newClass(t testing.TB, name string, d driver, detach testdriver.Fault) {
	t.Helper()
	_, err := s.StorageV1().StorageClasses().Create(t.Context(), &storage.StorageClass{ObjectMeta: meta.ObjectMeta{Name: name}, Provisioner: d.Name}, meta.CreateOptions{})
	must(t, err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		for ctx, made := t.Context(), map[string]bool{}; ctx.Err() == nil; time.Sleep(300 * time.Millisecond) {
			claims, err := s.CoreV1().PersistentVolumeClaims("").List(ctx, meta.ListOptions{})
			if err != nil {
				continue
			}
			for _, claim := range claims.Items {
				if disk, class := "pvc-"+string(claim.UID), claim.Spec.StorageClassName; class != nil && *class == name && !made[disk] {
					made[disk] = true
					if err := errors.Join(s.faults.Set(disk, testdriver.Detach, detach), s.provision(ctx, disk, claim, d)); err != nil {
						t.Errorf("provision %s: %v", claim.Name, err)
					}
				}
			}
		}
	})
}

func (s *site) provision(ctx context.Context, disk string, claim core.PersistentVolumeClaim, d driver) error {
	const size = 64 << 20 // No test fills it, whatever its claim asks for.
	if _, err := s.SAN.Create(disk, size); err != nil {
		return err
	}
	_, err := s.CoreV1().PersistentVolumes().Create(ctx, &core.PersistentVolume{
		ObjectMeta: meta.ObjectMeta{Name: disk, Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": d.Name}},
		Spec: core.PersistentVolumeSpec{
			AccessModes: claim.Spec.AccessModes, Capacity: claim.Spec.Resources.Requests, StorageClassName: *claim.Spec.StorageClassName,
			ClaimRef:               &core.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
			PersistentVolumeSource: core.PersistentVolumeSource{CSI: &core.CSIPersistentVolumeSource{Driver: d.Name, VolumeHandle: disk, FSType: string(ext4)}},
		},
	}, meta.CreateOptions{})
	return err
}
