package mirror

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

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
