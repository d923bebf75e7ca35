package agent

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

// metrics have labels from fixed sets only: never a volume, a pod or a message.
type metrics struct {
	grants, dropped             prometheus.Counter
	refusals, releases, seals   *prometheus.CounterVec
	waitSeconds                 prometheus.Histogram
	storeSeconds, driverSeconds *prometheus.HistogramVec
}

func newMetrics(registry prometheus.Registerer) *metrics {
	factory := promauto.With(registry)
	counters := func(name, help, label string, values ...string) *prometheus.CounterVec {
		vec := factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{label})
		for _, value := range values {
			vec.WithLabelValues(value) // A series that starts at 1 shows no increase, and fires no alert.
		}
		return vec
	}
	latency := func(name, help string, labels ...string) *prometheus.HistogramVec {
		return factory.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.001, 4, 9)}, labels)
	}
	return &metrics{
		grants:  factory.NewCounter(prometheus.CounterOpts{Name: "csi_fence_grants_total", Help: "Stages and publishes that took the hold or the token."}),
		dropped: factory.NewCounter(prometheus.CounterOpts{Name: "csi_fence_witness_dropped_total", Help: "Datagrams that the witness port did not take."}),
		refusals: counters("csi_fence_refusals_total", "Calls that were refused.", "reason", string(fencing.Held), string(fencing.SecondTarget),
			string(fencing.Sealed), string(fencing.Unavailable), string(fencing.Damaged), string(fencing.DriverLied), string(fencing.Invalid)),
		releases: counters("csi_fence_releases_total", "Tokens that were released.", "evidence",
			string(lease.EvidenceUnmounted), string(lease.EvidenceSealed), string(lease.EvidenceOperator), string(lease.EvidenceScopeOff)),
		seals: counters("csi_fence_seals_total", "Volumes whose writers were stopped.", "cause",
			string(rules.SealPromise), string(rules.SealAsked), string(rules.SealLost)),
		waitSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "csi_fence_wait_seconds", Help: "Time from a mount's first refusal to its end.", Buckets: prometheus.ExponentialBuckets(0.25, 4, 8),
		}),
		storeSeconds:  latency("csi_fence_store_seconds", "Latency of the store.", "operation", "result"),
		driverSeconds: latency("csi_fence_driver_seconds", "Latency of the driver, for gated calls.", "call"),
	}
}

func (m *metrics) count(count volume.Count) {
	switch count.Metric {
	case volume.Grants:
		m.grants.Inc()
	case volume.Refusals:
		m.refusals.WithLabelValues(count.Label).Inc()
	case volume.Releases:
		m.releases.WithLabelValues(count.Label).Inc()
	case volume.Seals:
		m.seals.WithLabelValues(count.Label).Inc()
	case volume.Waits:
		m.waitSeconds.Observe(count.Value.Seconds())
	}
}

// observe registers the gauges, which ask the mailbox when they are scraped.
func (m *metrics) observe(a *Agent, registry prometheus.Registerer) {
	gauge := func(name, help string, labels prometheus.Labels, read func(now rules.Instant) float64) {
		promauto.With(registry).NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: labels}, func() (value float64) {
			a.ask(func() { value = read(a.machine.Now()) })
			return value
		})
	}
	overVolumes := func(fold func(total float64, v *volumeMachine, now rules.Instant) float64) func(rules.Instant) float64 {
		return func(now rules.Instant) (total float64) {
			for _, v := range a.volumes {
				total = fold(total, v, now)
			}
			return total
		}
	}
	started := a.machine.Now()
	gauge("csi_fence_heartbeat_age_seconds", "Time since the last acknowledged heartbeat was sent, or since the start.", nil, func(now rules.Instant) float64 {
		return now.Sub(max(started, a.promise.LastAcknowledged())).Seconds()
	})
	gauge("csi_fence_promising", "Whether the node has promised.", nil, func(rules.Instant) float64 { return one(a.promise.Promising()) })
	gauge("csi_fence_witnesses", "Witnesses that the node's promise names.", nil, func(now rules.Instant) float64 {
		witnesses, _ := a.promise.Witnessed(now)
		return float64(witnesses)
	})
	gauge("csi_fence_vouched", "Whether the node's auto volumes keep running because its witnesses cannot reach the store either.", nil, func(now rules.Instant) float64 {
		_, vouched := a.promise.Witnessed(now)
		return one(vouched)
	})
	gauge("csi_fence_enforcing", "Whether the proxy enforces, rather than observes.", nil, func(now rules.Instant) float64 { return one(!a.promise.Self(now).Observing) })
	gauge("csi_fence_volumes_held", "Volumes that the node holds.", nil, overVolumes(func(total float64, v *volumeMachine, _ rules.Instant) float64 {
		return total + one(v.status.Entry.Holds() && v.status.Entry.Seal != rules.SealLost)
	}))
	gauge("csi_fence_longest_wait_seconds", "How long the oldest refused mount has waited.", nil, overVolumes(func(longest float64, v *volumeMachine, now rules.Instant) float64 {
		return max(longest, v.state.LongestWait(now).Seconds())
	}))
	for _, kind := range rules.NoteKinds {
		gauge("csi_fence_notes", "What the node has to report.", prometheus.Labels{"kind": string(kind)}, overVolumes(func(total float64, v *volumeMachine, _ rules.Instant) float64 {
			for _, note := range v.status.Notes {
				total += one(note.Kind == kind)
			}
			return total
		}))
	}
}

func one(yes bool) float64 {
	if yes {
		return 1
	}
	return 0
}

func (m *metrics) timed(call string, forward fencing.Forward) fencing.Forward {
	return func(ctx context.Context) error {
		defer prometheus.NewTimer(m.driverSeconds.WithLabelValues(call)).ObserveDuration()
		return forward(ctx)
	}
}

type timedStore struct {
	lease.Store
	seconds *prometheus.HistogramVec
}

func (s timedStore) Get(ctx context.Context, name lease.Name) (lease.Record, error) {
	began := time.Now()
	record, err := s.Store.Get(ctx, name)
	s.observe("get", began, err)
	return record, err
}

func (s timedStore) Swap(ctx context.Context, next lease.Record) (lease.Revision, error) {
	began := time.Now()
	revision, err := s.Store.Swap(ctx, next)
	s.observe("swap", began, err)
	return revision, err
}

func (s timedStore) observe(operation string, began time.Time, err error) {
	result := "ok"
	if errors.Is(err, lease.ErrConflict) {
		result = "conflict"
	} else if err != nil {
		result = "error"
	}
	s.seconds.WithLabelValues(operation, result).Observe(time.Since(began).Seconds())
}
