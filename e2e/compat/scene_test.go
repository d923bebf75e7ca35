//go:build compat

package compat

import (
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

// A scene is one build's proxies and controller on a real API server, and what a program can see of them.
type scene struct {
	*rigtest.Cluster
	t     *testing.T
	build build
	found surface
	// endpoints has the address of each daemon's metrics, by its command.
	endpoints map[string]string
}

func newScene(t *testing.T, b build) *scene {
	return &scene{Cluster: rigtest.New(t, rigtest.Kube), t: t, build: b, found: surface{}, endpoints: map[string]string{}}
}

func (s *scene) serveMetrics(command string) []string {
	s.endpoints[command] = leasetest.ReserveAddress(s.t)
	return []string{"--http-endpoint", s.endpoints[command]}
}

func (s *scene) addNode(name string, flags ...string) *rigtest.Node {
	ctx, n := s.t.Context(), s.Machine(name, flags...)
	object := metav1.ObjectMeta{Name: n.Name}
	ready := corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}}
	node, err := s.Kube.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: object, Status: ready}, metav1.CreateOptions{})
	must(s.t, err)
	// The API server taints a new node as not ready, and the controller that would lift that does not run here.
	node.Spec.Taints = nil
	_, nodeErr := s.Kube.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{})
	drivers := storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: s.Driver, NodeID: n.Name}}}
	_, csiNodeErr := s.Kube.StorageV1().CSINodes().Create(ctx, &storagev1.CSINode{ObjectMeta: object, Spec: drivers}, metav1.CreateOptions{})
	must(s.t, nodeErr, csiNodeErr, n.Driver.Start(), n.StartProxy(s.build.binary(), n.Flags...))
	n.Record()
	return n
}

func (s *scene) startController() *rig.Process {
	args := slices.Concat([]string{"controller"}, s.StoreFlags, s.serveMetrics("controller"))
	controller, err := rig.Spawn(rig.Command(s.build.binary(), args...), filepath.Join(s.t.TempDir(), "log"))
	must(s.t, err)
	s.t.Cleanup(controller.Kill)
	return controller
}

// end takes away what belongs to no namespace, and so would be part of the next scene.
func (s *scene) end() {
	ctx, all := s.t.Context(), metav1.ListOptions{}
	must(s.t, s.Kube.StorageV1().CSINodes().DeleteCollection(ctx, metav1.DeleteOptions{}, all), s.Kube.CoreV1().Nodes().DeleteCollection(ctx, metav1.DeleteOptions{}, all))
}

// try runs a command line, in which NS stands for the scene's name and TOKEN for token.
func (s *scene) try(line, token string) result {
	r := s.build.run(s.t, "", slices.Concat(strings.Fields(strings.NewReplacer("NS", s.Name, "TOKEN", token).Replace(line)), s.StoreFlags)...)
	r.stdout = strings.ReplaceAll(r.stdout, s.Name+"-", "")
	return r
}

// ask records the answers to command lines, in order.
func (s *scene) ask(moment, token string, lines ...string) {
	for _, line := range lines {
		s.found.addAnswer(s.t, moment+", "+line, s.try(line, token))
	}
}

// addMetrics records each of csi-fence's metrics with its type, and the labels of each series.
func (s *scene) addMetrics() {
	for command, address := range s.endpoints {
		reply, err := http.Get("http://" + address + "/metrics")
		must(s.t, err)
		text, err := io.ReadAll(reply.Body)
		must(s.t, err, reply.Body.Close())
		parser := expfmt.NewTextParser(model.UTF8Validation)
		families, err := parser.TextToMetricFamilies(strings.NewReader(string(text)))
		must(s.t, err)
		for name, family := range families {
			if !strings.HasPrefix(name, "csi_fence_") {
				continue
			}
			for _, series := range family.GetMetric() {
				var labels []string
				for _, label := range series.GetLabel() {
					labels = append(labels, label.GetName())
					// Whether a write meets a conflict or an error is up to chance.
					if label.GetName() != "result" || label.GetValue() == "ok" {
						s.found[command+" metric "+name+" "+label.GetName()+"="+label.GetValue()] = ""
					}
				}
				s.found[command+" metric "+name] = family.GetType().String() + " by " + strings.Join(labels, ",")
			}
		}
	}
}

// addNames records csi-fence's annotations, labels, finalizers and taints on each kind of object.
func (s *scene) addNames() {
	for _, path := range []string{
		"/api/v1/nodes", "/api/v1/namespaces/NS/pods", "/api/v1/namespaces/NS/persistentvolumeclaims", "/apis/coordination.k8s.io/v1/namespaces/NS/leases",
	} {
		list, err := s.Kube.CoreV1().RESTClient().Get().AbsPath(strings.ReplaceAll(path, "NS", s.Name)).SetHeader("Accept", "application/json").DoRaw(s.t.Context())
		must(s.t, err)
		for _, name := range ourNames.FindAllString(string(list), -1) {
			s.found[filepath.Base(path)+" have "+name] = ""
		}
	}
}

// awaitAnnotation returns the object once the controller has written an annotation that has this in its key or value.
func awaitAnnotation[T metav1.Object](s *scene, text string, get func() (T, error)) (object T) {
	s.Eventually("the controller annotates with "+text, func() bool {
		var err error
		object, err = get()
		must(s.t, err)
		for key, value := range object.GetAnnotations() {
			if strings.Contains(key+value, text) {
				return true
			}
		}
		return false
	})
	return object
}
