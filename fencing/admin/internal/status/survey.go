package status

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/leader"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/proxies"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// Survey is the records and objects that the caller may read, with an error for each part that is missing.
type Survey struct {
	selection Selection
	Facts     verdict.Facts
	PVCs      []*corev1.PersistentVolumeClaim
	PVCsErr   error

	recordsErr, storageErr, nodesErr error
}

// Read reads the records and the cluster. It fails only if what can be read gives no answer at all.
func Read(ctx context.Context, c *client.Client, selection Selection) (*Survey, error) {
	s := &Survey{selection: selection, Facts: verdict.Facts{Silent: c.LooksSilent}, PVCsErr: client.ErrNoKubernetes, storageErr: client.ErrNoKubernetes}
	var readers sync.WaitGroup
	readers.Go(func() { s.Facts.Records, s.recordsErr = c.Snapshot(ctx) })
	if c.Kube != nil {
		readers.Go(func() {
			var options metav1.ListOptions
			selection.narrow(&options)
			s.PVCs, s.PVCsErr = objects.List[corev1.PersistentVolumeClaim](ctx, c.Kube.CoreV1().PersistentVolumeClaims(selection.Namespace).List, options)
		})
		readers.Go(func() {
			var group errgroup.Group
			group.Go(objects.ListInto(ctx, &s.Facts.PVs, c.Kube.CoreV1().PersistentVolumes().List))
			group.Go(objects.ListInto(ctx, &s.Facts.Classes, c.Kube.StorageV1().StorageClasses().List))
			group.Go(objects.ListInto(ctx, &s.Facts.CSINodes, c.Kube.StorageV1().CSINodes().List))
			s.storageErr = group.Wait()
		})
		readers.Go(func() { s.Facts.NoController = leader.Look(ctx, c).State.IsDown() })
		readers.Go(func() { s.Facts.WindowsNodes, s.nodesErr = windowsNodes(ctx, c) })
	}
	readers.Wait()
	switch {
	case s.recordsErr != nil && !apierrors.IsForbidden(s.recordsErr):
		return nil, s.recordsErr
	case s.recordsErr != nil && s.PVCsErr != nil:
		return nil, s.PVCsErr
	}
	return s, nil
}

// Source tells what the verdicts are based on, given what could be read.
func (s *Survey) Source() Source {
	switch {
	case s.PVCsErr != nil:
		return FromRecords
	case s.recordsErr != nil || s.storageErr != nil:
		return FromMirror
	default:
		return FromCluster
	}
}

// Claims returns the selected claims, sorted.
func (s *Survey) Claims() []verdict.Claim {
	judge, source := verdict.NewJudge(s.Facts), s.Source()
	claims := make([]verdict.Claim, 0, len(s.PVCs))
	shown, bound := map[lease.Name]bool{}, map[string]bool{}
	for _, pvc := range s.PVCs {
		var claim verdict.Claim
		if source == FromMirror {
			claim, _ = verdict.FromMirror(pvc)
		} else {
			claim = judge.Claim(pvc)
		}
		claims, shown[claim.Record] = append(claims, claim), true
		if claim.Record == "" && claim.PV != "" && source == FromMirror {
			bound[claim.PV] = true
		}
	}
	for _, v := range s.Facts.Records.Volumes {
		// A hold or a slow unmount outlives its claim, and must still be shown.
		if source == FromRecords || (v.Hold != nil || judge.HasNotes(v.Name())) && !shown[v.Name()] && !bound[v.PV] {
			claims = append(claims, s.judgeRecord(judge, v))
		}
	}
	for _, damage := range s.Facts.Records.Damaged {
		if damage.Name.Kind() == lease.KindVolume && !shown[damage.Name] {
			claims = append(claims, verdict.Damaged(damage))
		}
	}
	claims = slices.DeleteFunc(claims, func(c verdict.Claim) bool { return !s.selection.Matches(c) })
	slices.SortFunc(claims, func(a, b verdict.Claim) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.PV, b.PV),
			cmp.Compare(a.VolumeID, b.VolumeID), cmp.Compare(a.Record, b.Record))
	})
	return claims
}

func (s *Survey) judgeRecord(judge *verdict.Judge, v lease.Volume) verdict.Claim {
	claim := judge.Volume(v)
	switch {
	case claim.Verdict != verdict.Protected || s.withoutKubernetes():
	case s.storageErr != nil:
		claim.Verdict, claim.Why = verdict.Unknown, "cannot tell whether every node is wrapped"
	case s.PVCsErr == nil:
		claim.Why = "no claim is bound to it"
	}
	return claim
}

// withoutKubernetes reports whether there is no Kubernetes, so that the only nodes are those with a record.
func (s *Survey) withoutKubernetes() bool { return errors.Is(s.PVCsErr, client.ErrNoKubernetes) }

func (s *Survey) warnings() []string {
	var warnings []string
	switch source := s.Source(); {
	case source == FromRecords && !s.withoutKubernetes():
		warnings = append(warnings, "only volumes with a record are shown, because claims cannot be read: "+s.PVCsErr.Error())
	case source == FromMirror && s.storageErr != nil && !apierrors.IsForbidden(s.storageErr):
		warnings = append(warnings, "this is the controller's copy on each claim, because the cluster cannot be read: "+s.storageErr.Error())
	}
	if s.recordsErr == nil && len(s.Facts.Records.Nodes) == 0 {
		warnings = append(warnings, proxies.NoneFound)
	}
	if s.Facts.NoController && len(s.Facts.Records.Cluster.Failover) > 0 {
		warnings = append(warnings, "no controller is running, so nothing fails over")
	}
	for _, damage := range s.Facts.Records.Damaged {
		if damage.Name.Kind() != lease.KindVolume {
			warnings = append(warnings, damage.Error())
		}
	}
	return warnings
}
