package drill

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// readVersions leaves out what it cannot read: that is no reason to lose the result.
func (d *drill) readVersions(ctx context.Context) Versions {
	versions := Versions{CSIFence: d.Version, Driver: []string{}, Kernels: map[string]string{}}
	if server, err := d.Admin.Kube.Discovery().ServerVersion(); err == nil {
		versions.Kubernetes = server.GitVersion
	}
	for _, w := range d.writers {
		if node, err := d.Admin.Kube.CoreV1().Nodes().Get(ctx, w.node, metav1.GetOptions{}); err == nil {
			versions.Kernels[w.node] = node.Status.NodeInfo.KernelVersion
		}
	}
	if d.holder != nil {
		pods, _ := d.podsOn(ctx, d.holder.node)
		versions.Driver = append(versions.Driver, driverImages(pods, d.driver)...)
	}
	return versions
}

// driverImages picks among a node's pods by the driver's name, which nearly all have in the path of their socket.
func driverImages(pods []corev1.Pod, driver string) (images []string) {
	plugins := slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !strings.Contains(pod.Spec.String(), "kubelet-registration-path") })
	if len(plugins) > 1 {
		plugins = slices.DeleteFunc(plugins, func(pod corev1.Pod) bool { return !strings.Contains(pod.Spec.String(), "/"+driver) })
	}
	for _, pod := range plugins {
		for _, container := range pod.Spec.Containers {
			if !strings.HasPrefix(container.Name, "csi-fence") && !slices.Contains(images, container.Image) {
				images = append(images, container.Image)
			}
		}
	}
	return images
}
