package controller

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

func TestOnlyALinuxNodeWithNoProxyEndsAutomaticFailover(t *testing.T) {
	const driver = "disk.csi.test"
	for system, want := range map[string]lease.Obstacle{"windows": "", "linux": lease.ObstacleUnwrapped} {
		var cluster objects
		var proxies []lease.Node
		for name, system := range map[string]string{"n1": "linux", "n2": "linux", "bare": system} {
			named := metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelOSStable: system}}
			cluster.nodes = append(cluster.nodes, &corev1.Node{ObjectMeta: named})
			cluster.csiNodes = append(cluster.csiNodes, &storagev1.CSINode{ObjectMeta: named, Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: driver}}}})
			if name != "bare" {
				proxies = append(proxies, lease.Node{NodeKey: lease.NodeKey{Driver: driver, Node: name}, Mode: lease.ModeEnforce, Interval: time.Second})
			}
		}
		findings := rules.Findings(rules.NewRecords(nil, proxies, lease.Cluster{}, nil), viewOf(cluster), func(lease.Node) time.Duration { return 0 })
		if findings[driver] != want {
			t.Errorf("with a bare %s node, the obstacle is %q, want %q", system, findings[driver], want)
		}
	}
}

func TestATrimmedPodStillShowsWhichClaimsItMounts(t *testing.T) {
	pod := &corev1.Pod{Spec: corev1.PodSpec{
		InitContainers: []corev1.Container{{VolumeMounts: []corev1.VolumeMount{{Name: "at-init"}}}},
		Containers:     []corev1.Container{{VolumeMounts: []corev1.VolumeMount{{Name: "files"}}}, {VolumeDevices: []corev1.VolumeDevice{{Name: "raw"}}}},
		EphemeralContainers: []corev1.EphemeralContainer{
			{EphemeralContainerCommon: corev1.EphemeralContainerCommon{VolumeMounts: []corev1.VolumeMount{{Name: "debugged"}, {Name: "files"}}}},
		},
	}}
	want := []rules.ClaimUse{{Name: "at-init"}, {Name: "files"}, {Name: "raw"}, {Name: "debugged", DebugOnly: true}, {Name: "only-listed", Unmounted: true}}
	for _, use := range want {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: use.Name}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: use.Name, VolumeSource: source})
	}
	// An informer may trim an object more than once.
	for trims := range 3 {
		if got := viewOf(objects{pods: []*corev1.Pod{pod}}).Pods[0].Claims; !slices.Equal(got, want) {
			t.Errorf("after %d trims: got %+v, want %+v", trims, got, want)
		}
		if _, err := trim(pod); err != nil {
			t.Fatal(err)
		}
	}
}

func TestAPodThatHasHadAContainerWaitsForNoVolume(t *testing.T) {
	created, waiting := corev1.ContainerStatus{ContainerID: "containerd://1"}, corev1.ContainerStatus{}
	for name, c := range map[string]struct {
		inits, containers []corev1.ContainerStatus
		pending           bool
	}{
		"no container yet":       {[]corev1.ContainerStatus{waiting}, []corev1.ContainerStatus{waiting}, true},
		"an init container runs": {[]corev1.ContainerStatus{created}, []corev1.ContainerStatus{waiting}, false},
		"a sidecar has no image": {nil, []corev1.ContainerStatus{created, waiting}, false},
	} {
		pod := &corev1.Pod{Status: corev1.PodStatus{Phase: corev1.PodPending, InitContainerStatuses: c.inits, ContainerStatuses: c.containers}}
		pod.Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}}}
		if _, err := trim(pod); err != nil {
			t.Fatal(err)
		}
		if got := viewOf(objects{pods: []*corev1.Pod{pod}}).Pods[0].Pending; got != c.pending {
			t.Errorf("%s: Pending is %t", name, got)
		}
	}
}
