package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-fence/csi-fence/deploy/inject"
	"github.com/csi-fence/csi-fence/deploy/manifest"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
)

type driverValues struct {
	Namespace      string            `json:"namespace"`
	Selector       map[string]string `json:"selector"`
	ServiceAccount string            `json:"serviceAccount"`
}

// Values implements admin.Client.DriverValues.
func Values(ctx context.Context, c *client.Client) (values []byte, leftOut []string, err error) {
	w, err := readWorkloads(ctx, c)
	if err != nil {
		return nil, nil, err
	}
	drivers := []driverValues{}
	for _, set := range w.daemonSets {
		if !isDriver(set.Spec.Template.Spec) {
			continue
		}
		selector, err := w.selectorFor(set)
		if err != nil {
			leftOut = append(leftOut, fmt.Sprintf("DaemonSet %s/%s is left out: %v", set.Namespace, set.Name, err))
			continue
		}
		drivers = append(drivers, driverValues{Namespace: set.Namespace, Selector: selector, ServiceAccount: accountOf(set.Spec.Template.Spec)})
	}
	values, err = manifest.ToYAML(map[string][]driverValues{"drivers": drivers})
	return values, leftOut, err
}

// selectorFor prefers the DaemonSet's own selector, which cannot change. Other labels may name a version, and miss after an upgrade.
func (w workloads) selectorFor(set *appsv1.DaemonSet) (map[string]string, error) {
	if len(sidecarsOf(set.Spec.Template.Spec)) > 0 {
		return nil, errors.New("its template has the proxy already")
	}
	if _, err := wantedSidecars(set.Spec.Template, inject.Options{Image: "csi-fence", LeaseNamespace: "csi-fence-system"}); err != nil {
		return nil, err
	}
	selector := set.Spec.Selector.MatchLabels
	if len(selector) == 0 || slices.ContainsFunc(w.pods, func(pod *corev1.Pod) bool {
		return pod.Namespace == set.Namespace && labels.SelectorFromSet(selector).Matches(labels.Set(pod.Labels)) && !isDriver(pod.Spec)
	}) {
		return nil, errors.New("its selector's matchLabels also match pods that are not the driver's node pods; write a narrower one by hand")
	}
	return selector, nil
}
