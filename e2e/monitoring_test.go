//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"

	"github.com/csi-fence/csi-fence/fencing/admin"
)

// monitoringObject has the fields of a PodMonitor, a PrometheusRule and a ConfigMap that the test needs.
type monitoringObject struct {
	Kind string
	Data map[string]string
	Spec struct {
		Selector            meta.LabelSelector
		PodMetricsEndpoints []struct{ Port string }
		Groups              json.RawMessage
	}
}

type prometheus struct {
	site *site
	url  string
	// queries are the dashboard's, and selectors those in the alert rules.
	queries, selectors []string
}

// startPrometheus does with the chart's objects what the Prometheus Operator would.
func (s *site) startPrometheus(t testing.TB) prometheus {
	t.Helper()
	p, dir := prometheus{site: s, url: "http://" + s.Address() + ":9090"}, t.TempDir()
	rendered := s.Run(t, "", "helm", "template", "csi-fence", filepath.Join(checkout, "deploy", "chart"), "-n", fenceNamespace, "-s", "templates/monitoring.yaml",
		"--set", "image.repository=csi-fence,image.tag=dev,monitoring.podMonitor=true,monitoring.prometheusRule=true,monitoring.dashboard=true")
	var targets []string
	for document := range strings.SplitSeq(rendered, "\n---\n") {
		var object monitoringObject
		must(t, yaml.Unmarshal([]byte(document), &object))
		switch object.Kind {
		case "PodMonitor":
			targets = append(targets, s.targetsOf(t, object)...)
		case "PrometheusRule":
			must(t, os.WriteFile(filepath.Join(dir, "rules.json"), fmt.Appendf(nil, `{"groups":%s}`, object.Spec.Groups), 0o644))
			for _, selector := range regexp.MustCompile(`csi_fence_\w+(\{.*?\})?`).FindAllString(string(object.Spec.Groups), -1) {
				p.selectors = append(p.selectors, strings.ReplaceAll(selector, `\"`, `"`))
			}
		case "ConfigMap":
			var dashboard struct {
				Panels []struct{ Targets []struct{ Expr string } }
			}
			must(t, json.Unmarshal([]byte(object.Data["csi-fence.json"]), &dashboard))
			for _, panel := range dashboard.Panels {
				p.queries = append(p.queries, panel.Targets[0].Expr)
			}
		}
	}
	if len(targets) != 1+len(s.Nodes) || len(p.queries) == 0 || len(p.selectors) == 0 {
		t.Fatalf("the targets are %v, from:\n%s", targets, rendered)
	}
	config := "{global: {scrape_interval: 1s, evaluation_interval: 1s}, rule_files: [rules.json], scrape_configs: [{job_name: pods, static_configs: [{targets: [%s]}]}]}"
	must(t, os.WriteFile(filepath.Join(dir, "config.yaml"), fmt.Appendf(nil, config, strings.Join(targets, ", ")), 0o644))
	server := exec.CommandContext(t.Context(), "prometheus", "--config.file="+dir+"/config.yaml", "--storage.tsdb.path="+dir+"/data", "--web.listen-address="+s.Address()+":9090")
	must(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() })
	return p
}

func (s *site) targetsOf(t testing.TB, monitor monitoringObject) (targets []string) {
	t.Helper()
	pods, err := s.CoreV1().Pods("").List(t.Context(), meta.ListOptions{LabelSelector: labels.Set(monitor.Spec.Selector.MatchLabels).String()})
	must(t, err)
	for _, pod := range pods.Items {
		for _, container := range pod.Spec.Containers {
			if ports := container.Ports; len(ports) > 0 && ports[0].Name == monitor.Spec.PodMetricsEndpoints[0].Port && pod.DeletionTimestamp == nil {
				targets = append(targets, strconv.Quote(net.JoinHostPort(pod.Status.PodIP, fmt.Sprint(ports[0].ContainerPort))))
			}
		}
	}
	return targets
}

// await returns once the query has a result, or once it has none.
func (p prometheus) await(t testing.TB, query string, wantResult bool) {
	t.Helper()
	eventually(t, query, func() error {
		result := p.site.Try(t, "", "promtool", "query", "instant", p.url, query)
		if result.Code != 0 || strings.Contains(result.Stdout, "=>") != wantResult {
			return fmt.Errorf("%s", result)
		}
		return nil
	})
}

func TestAFenceThatIsGoneIsNoticed(t *testing.T) {
	t.Parallel()
	const secret = "7777777"
	s := newSite(t, 2)
	s.install(t, s.manifest(t, staging))
	s.kubectl(t, "set", "env", "-n", driverNamespace, "daemonset/"+staging.Name, "KEY="+secret)
	s.awaitDrivers(t)
	values := append(wrappedByWebhook(staging), "proxy.metricsPort=9811")
	s.installController(t, s.Nodes[1], values...)
	s.kubectl(t, "create", "secret", "generic", "login", "--from-literal=password="+secret)
	v := s.newVolume(t, "data", staging, ext4, func(pv *core.PersistentVolume) {
		pv.Spec.MountOptions, pv.Spec.CSI.VolumeAttributes = []string{"max_batch_time=" + secret}, map[string]string{"key": secret}
		pv.Spec.CSI.NodePublishSecretRef = &core.SecretReference{Namespace: namespace, Name: "login"}
	})

	doctor := []string{"doctor"}
	s.awaitFinding(t, doctor, "no-toleration", staging.Name)
	s.follow(t, s.awaitFinding(t, doctor, "not-restarted", "n1, n2").Next...)
	s.kubectl(t, "patch", "-n", driverNamespace, "daemonset/"+staging.Name, "-p", `{"spec":{"template":{"spec":{"tolerations":[{"key":"csi-fence.io/lost","operator":"Exists"}]}}}}`)
	s.awaitDrivers(t)
	s.awaitAnswer(t, doctor, 0, "The installation is sound.")

	s.create(t, v.writerPod("first", on(s.Nodes[0])))
	first := v.awaitWriter(t)
	s.create(t, v.writerPod("second", on(s.Nodes[1])))
	s.awaitWaiter(t, "second", first.Pod)
	s.awaitEvent(t, "second", "FenceRefused") // kubelet's own Event can come first
	bundle := s.Shared("bundle.tar.gz")
	s.fence(t, "support-bundle", "-f", bundle)
	unpacked := s.Try(t, "", "tar", "-xzvOf", bundle).String()
	if strings.Contains(unpacked, secret) || strings.Contains(unpacked, "missing.txt") || !containsAll(unpacked, []string{"logs/n1_staging-", "_controller.log", `"msg":"starting"`, "FenceRefused"}) {
		t.Errorf("the bundle has:\n%s", unpacked)
	}
	s.delete(t, "second")

	p := s.startPrometheus(t)
	for _, query := range append(p.queries, p.selectors...) {
		p.await(t, query, true)
	}
	p.await(t, `csi_fence_claim_protected{claim="default/data"} == 1`, true)
	p.await(t, `ALERTS{alertname=~".*(Unwrapped|Wrapped|ProtectionLost)"}`, false)

	s.kubectl(t, "delete", "rolebinding", "-n", fenceNamespace, "csi-fence-proxy")
	s.awaitFinding(t, doctor, "missing-right", staging.Name, "update leases")
	// The driver's next release has other labels than the selector names.
	s.helm(t, append(values, "drivers[0].selector.release=old", "controller.replicas=1", "controller.nodeSelector.controller=here")...)
	s.restartDriver(t, staging)
	for _, code := range []admin.Code{"selector-misses", "unwrapped-driver"} {
		s.awaitFinding(t, doctor, code)
	}
	for _, alert := range []string{`CSIFenceDriverUnwrapped",driver="staging`, `CSIFenceProtectionLost",claim="default/data`, "CSIFenceNothingWrapped"} {
		p.await(t, `ALERTS{alertname="`+alert+`"}`, true)
	}
}
