package bundle

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
)

// logLines is how much of each log is kept, from its end.
const logLines = 5000

type versions struct {
	Kubernetes string         `json:"kubernetes"`
	Nodes      []nodeVersions `json:"nodes"`
}

type nodeVersions struct {
	Name    string   `json:"name"`
	Kubelet string   `json:"kubelet"`
	Kernel  string   `json:"kernel"`
	System  string   `json:"system"`
	Runtime string   `json:"runtime"`
	Taints  []string `json:"taints,omitempty"`
}

func readVersions(ctx context.Context, kube kubernetes.Interface) (v versions, err error) {
	server, err := kube.Discovery().ServerVersion()
	if err != nil {
		return v, err
	}
	nodes, err := kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return v, err
	}
	v.Kubernetes = server.GitVersion
	for _, node := range nodes.Items {
		info := node.Status.NodeInfo
		n := nodeVersions{Name: node.Name, Kubelet: info.KubeletVersion, Kernel: info.KernelVersion, System: info.OSImage, Runtime: info.ContainerRuntimeVersion}
		for _, taint := range node.Spec.Taints {
			n.Taints = append(n.Taints, taint.ToString())
		}
		v.Nodes = append(v.Nodes, n)
	}
	return v, nil
}

type event struct {
	Time    time.Time `json:"time"`
	Count   int32     `json:"count"`
	Reason  string    `json:"reason"`
	Kind    string    `json:"kind"`
	Object  lease.Ref `json:"object"`
	Message string    `json:"message"`
}

func readEvents(ctx context.Context, kube kubernetes.Interface) ([]event, error) {
	events := []event{}
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return kube.CoreV1().Events("").List(ctx, options)
	})
	err := pages.EachListItem(ctx, metav1.ListOptions{}, func(item runtime.Object) error {
		if e := item.(*corev1.Event); strings.HasPrefix(e.Source.Component, "csi-fence") {
			object := e.InvolvedObject
			events = append(events, event{e.LastTimestamp.Time, e.Count, e.Reason, object.Kind, lease.Ref{Namespace: object.Namespace, Name: object.Name}, e.Message})
		}
		return nil
	})
	slices.SortStableFunc(events, func(a, b event) int { return a.Time.Compare(b.Time) })
	return events, err
}

type container struct {
	Pod      lease.Ref `json:"pod"`
	Node     string    `json:"node"`
	Name     string    `json:"name"`
	Image    string    `json:"image"`
	Ready    bool      `json:"ready"`
	Restarts int32     `json:"restarts"`
}

func addPods(ctx context.Context, a *archive, c *admin.Client) {
	containers := []container{}
	for _, selector := range []string{fencing.WrappedLabel, "app.kubernetes.io/name=csi-fence,app.kubernetes.io/component=controller"} {
		pods, err := c.Kube.CoreV1().Pods("").List(ctx, metav1.ListOptions{LabelSelector: selector})
		if err != nil {
			a.add("each log of the pods with "+selector, nil, err)
			continue
		}
		for _, pod := range pods.Items {
			for _, s := range pod.Status.ContainerStatuses {
				found := container{lease.Ref{Namespace: pod.Namespace, Name: pod.Name}, pod.Spec.NodeName, s.Name, s.Image, s.Ready, s.RestartCount}
				if containers = append(containers, found); strings.HasPrefix(s.Name, "csi-fence") || selector != fencing.WrappedLabel && s.Name == "controller" {
					addLogs(ctx, a, c, found)
				}
			}
		}
	}
	addJSON(a, "containers.json", func() ([]container, error) { return containers, nil })
}

func addLogs(ctx context.Context, a *archive, c *admin.Client, of container) {
	c.Progress(fmt.Sprintf("Reading the log of pod %s on node %s", of.Pod, of.Node))
	add := func(suffix string, previous bool) {
		log, err := c.Kube.CoreV1().Pods(of.Pod.Namespace).GetLogs(of.Pod.Name, &corev1.PodLogOptions{Container: of.Name, Previous: previous, TailLines: new(int64(logLines))}).DoRaw(ctx)
		a.add("logs/"+fileName(of.Node, of.Pod.Name, of.Name)+suffix, log, err)
	}
	if add(".log", false); of.Restarts > 0 {
		add(".previous.log", true)
	}
}
