//go:build e2e

package e2e

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/e2e/internal/cluster"
	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
	"github.com/csi-fence/csi-fence/lease"
)

// finely makes a writer's first and last writes tell the time to within 25 ms.
var finely = writerFlag("--interval=25ms")

func median(samples []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(samples))[len(samples)/2]
}

// report gives a figure with its baseline, and fails if their ratio is over the limit.
func report(b *testing.B, figure, baseline time.Duration, limit float64) {
	b.Helper()
	ratio := figure.Seconds() / baseline.Seconds()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(figure.Seconds(), "s")
	b.ReportMetric(baseline.Seconds(), "baseline-s")
	b.ReportMetric(ratio, "ratio")
	if ratio > limit {
		b.Errorf("%s is %.2f times %s, want at most %.2f", figure, ratio, baseline, limit)
	}
}

func (v *volume) turnOf(t testing.TB, w writelog.Writer) writelog.Turn {
	t.Helper()
	turns := v.acknowledged(t).Turns()
	return turns[slices.IndexFunc(turns, func(turn writelog.Turn) bool { return turn.Writer == w })]
}

// timeStart returns the time from a pod's creation to its first write, and leaves the volume unmounted.
func (v *volume) timeStart(t testing.TB, node *cluster.Node) time.Duration {
	t.Helper()
	created := time.Now()
	v.site.create(t, v.writerPod(v.name, on(node)))
	writer := v.awaitWriter(t)
	v.site.delete(t, v.name)
	v.site.awaitGone(t, v.name)
	awaitCleanNode(t, node, v)
	return v.turnOf(t, writer).First.Sub(created)
}

// A standby is a pod that waits for a volume, and the writer that it waits for.
type standby struct {
	*volume
	holder writelog.Writer
}

func (s *site) newStandby(t testing.TB, name string, from, to *cluster.Node) standby {
	t.Helper()
	v := s.newVolume(t, name, staging, ext4)
	s.create(t, v.writerPod(name+"-old", on(from), finely))
	holder := v.awaitWriter(t)
	s.create(t, v.writerPod(name+"-new", on(to)))
	s.awaitWaiter(t, name+"-new", holder.Pod)
	return standby{v, holder}
}

// timeHandover returns the time from the holder's last write to the standby's first.
func (s standby) timeHandover(t testing.TB) time.Duration {
	t.Helper()
	s.site.delete(t, s.holder.Pod)
	successor := s.awaitWriter(t, s.holder)
	s.judge(t, s.holder, successor)
	s.site.delete(t, successor.Pod)
	s.site.awaitGone(t, successor.Pod)
	return s.turnOf(t, successor).First.Sub(s.turnOf(t, s.holder).Last)
}

func BenchmarkStartAndHandover(b *testing.B) {
	s := newSite(b, 2)
	n1 := s.Nodes[0]
	s.installController(b, s.Nodes[1])
	s.install(b, s.manifest(b, unfenced), s.injected(b, staging))
	plain, wrapped := s.newVolume(b, "plain", unfenced, ext4), s.newVolume(b, "wrapped", staging, ext4)
	plain.timeStart(b, n1) // the first start formats the disk
	wrapped.timeStart(b, n1)

	// compare takes a plain pod start before each sample, so that both see the same machine.
	compare := func(name string, count int, limit float64, sample func(b *testing.B, i int) time.Duration) {
		b.Run(name, func(b *testing.B) {
			var starts, samples []time.Duration
			for i := range count {
				starts = append(starts, plain.timeStart(b, n1))
				samples = append(samples, sample(b, i))
			}
			b.Logf("from %s to %s; plain starts from %s to %s", slices.Min(samples), slices.Max(samples), slices.Min(starts), slices.Max(starts))
			report(b, median(samples), median(starts), limit)
		})
	}
	compare("wrapped pod start", 20, 1.05, func(b *testing.B, _ int) time.Duration { return wrapped.timeStart(b, n1) })
	for _, to := range s.Nodes {
		compare("handover from n1 to "+to.Name, 15, 1.5, func(b *testing.B, i int) time.Duration {
			return s.newStandby(b, fmt.Sprint("soon-", to.Name, "-", i), n1, to).timeHandover(b)
		})
	}

	const late = 9
	standbys := map[string][]standby{}
	for i := range late {
		for _, to := range s.Nodes {
			standbys[to.Name] = append(standbys[to.Name], s.newStandby(b, fmt.Sprint("late-", to.Name, "-", i), n1, to))
		}
	}
	time.Sleep(130 * time.Second) // past kubelet's longest back-off, and a call's deadline
	for _, to := range s.Nodes {
		compare("handover from n1 to "+to.Name+" after a long wait", late, 1.5, func(b *testing.B, i int) time.Duration {
			return standbys[to.Name][i].timeHandover(b)
		})
	}
}

// BenchmarkFailover times a partition to the replacement's first write, beside the promise that has to run out.
func BenchmarkFailover(b *testing.B) {
	const allowance = 5 * time.Second
	for _, promise := range []lease.Promise{quickPromise, {SelfFenceAfter: 15 * time.Second, WatchdogTimeout: 10 * time.Second}} {
		b.Run(fmt.Sprint("promise of ", promise.RunsOutAfter()), func(b *testing.B) {
			s := newSite(b, 2)
			n1, n2 := s.Nodes[0], s.Nodes[1]
			s.installController(b, n2)
			s.install(b, s.injected(b, staging, promising(promise, 0)...), s.injected(b, attaching, promising(promise, 1)...))
			tenants := []*tenant{{volume: s.newVolume(b, "no-attach", staging, ext4, auto)}, {volume: s.newVolume(b, "attach", attaching, ext4, auto)}}
			for _, w := range tenants {
				s.deployStateful(b, w.writerPod(w.name, preferring(n1, n2)))
				w.awaitNext(b, n1)
				w.awaitPromise(b)
			}

			partitioned := time.Now()
			n1.Partition(b)
			for _, w := range tenants {
				w.awaitNext(b, n2)
			}
			for _, w := range tenants {
				w.judge(b, w.writers...)
				b.Run(w.name, func(b *testing.B) {
					limit := 1 + allowance.Seconds()/promise.RunsOutAfter().Seconds()
					if w.key.Driver == attaching.Name {
						limit = math.Inf(1) // Kubernetes sets this pace
					}
					report(b, w.turnOf(b, w.writers[1]).First.Sub(partitioned), promise.RunsOutAfter(), limit)
				})
			}
		})
	}
}
