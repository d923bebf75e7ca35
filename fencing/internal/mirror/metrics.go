package mirror

import (
	"slices"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
)

var (
	claimsDesc    = prometheus.NewDesc("csi_fence_claims", "Bound claims, by their verdict.", []string{"verdict"}, nil)
	protectedDesc = prometheus.NewDesc("csi_fence_claim_protected", "Whether a claim of a CSI driver is protected.", []string{"claim", "driver"}, nil)
	wrappedDesc   = prometheus.NewDesc("csi_fence_wrapped_nodes", "Nodes on which a driver has a proxy.", []string{"driver"}, nil)
	unwrappedDesc = prometheus.NewDesc("csi_fence_unwrapped_nodes", "Linux nodes that run a driver with no proxy.", []string{"driver"}, nil)
)

// Coverage exports what is fenced and what is not. It is empty while the mirror does not run, so a standby reports nothing stale.
type Coverage struct{ latest atomic.Pointer[covered] }

type covered struct {
	claims  []verdict.Claim
	proxies []verdict.Proxy
}

func cover(facts verdict.Facts, claims []*corev1.PersistentVolumeClaim) *covered {
	judge := verdict.NewJudge(facts)
	c := &covered{claims: make([]verdict.Claim, len(claims)), proxies: judge.Proxies()}
	for i, claim := range claims {
		c.claims[i] = judge.Claim(claim)
	}
	return c
}

// asNodesStand corrects two things that records alone get wrong, since alerts rest on this. A node that was shut down mounts nothing,
// so it is not unwrapped. A Ready node whose proxy is silent, and which has no wrapped pod, is.
func asNodesStand(facts verdict.Facts, nodes []*corev1.Node, pods []*corev1.Pod) (adjusted verdict.Facts, differs bool) {
	ready, hasProxy := map[string]bool{}, map[string]bool{}
	for _, node := range nodes {
		ready[node.Name] = slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		})
	}
	for _, pod := range pods {
		if pod.Labels[fencing.WrappedLabel] != "" {
			hasProxy[pod.Spec.NodeName] = true
		}
	}
	facts.Records.Nodes = slices.Clone(facts.Records.Nodes)
	for i, n := range facts.Records.Nodes {
		if n.Stopped && !ready[n.Node] || !n.Stopped && ready[n.Node] && !hasProxy[n.Node] && facts.Silent(n) {
			facts.Records.Nodes[i].Stopped, differs = !n.Stopped, true
		}
	}
	return facts, differs
}

// Describe implements prometheus.Collector.
func (*Coverage) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{claimsDesc, protectedDesc, wrappedDesc, unwrappedDesc} {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (c *Coverage) Collect(out chan<- prometheus.Metric) {
	latest := c.latest.Load()
	if latest == nil {
		return
	}
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	oneIf := map[bool]float64{true: 1}
	verdicts := map[verdict.Verdict]float64{verdict.Protected: 0, verdict.Observing: 0, verdict.Unprotected: 0, verdict.Unknown: 0}
	for _, claim := range latest.claims {
		verdicts[claim.Verdict]++
		if claim.Driver != "" {
			gauge(protectedDesc, oneIf[claim.Verdict == verdict.Protected], claim.Ref.String(), claim.Driver)
		}
	}
	for v, count := range verdicts {
		gauge(claimsDesc, count, string(v))
	}
	wrapped, unwrapped := map[string]float64{}, map[string]float64{}
	for _, p := range latest.proxies {
		wrapped[p.Driver] += oneIf[p.Wrapped]
		unwrapped[p.Driver] += oneIf[!p.Wrapped && !p.Windows]
	}
	for driver := range wrapped {
		gauge(wrappedDesc, wrapped[driver], driver)
		gauge(unwrappedDesc, unwrapped[driver], driver)
	}
}
