//go:build e2e

package e2e

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/e2e/internal/cluster"
	"github.com/csi-fence/csi-fence/e2e/internal/history"
	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
	"github.com/csi-fence/csi-fence/lease"
)

var (
	chaosFaults = flag.Int("chaos.faults", 16, "the least number of faults in TestChaos")
	chaosSeed   = flag.Uint64("chaos.seed", 1, "the seed of the faults in TestChaos")

	chaosPromise = lease.Promise{SelfFenceAfter: 6 * time.Second, WatchdogTimeout: 3 * time.Second}
	// stubborn writers use all of their grace period, as a busy database does.
	stubborn = writerFlag("--stubborn")
)

// A short run goes on for up to this many rounds, until the control has had two writers.
// It has them only if a replacement starts before the old pod ends, and other faults can delay that.
const roundsForTheControl = 6

// A subject is one volume under chaos.
type subject struct {
	*volume
	title string
	// awaitWork returns once a pod is serving it. countRows ends its load.
	awaitWork func()
	countRows func() (acknowledged, lost int)

	mu      sync.Mutex
	history history.Volume
	// evidence counts the releases by their reason.
	evidence map[lease.Evidence]int
}

func TestChaos(t *testing.T) {
	t.Parallel()
	s := newSiteWith(t, cluster.Options{Nodes: 3, ExpectResets: true})
	s.helm(t, "controller.detachAfter="+quickDetach.String())
	s.awaitController(t)
	s.install(t, s.injected(t, staging, append(promising(chaosPromise, 0), witnessPort)...),
		s.injected(t, minimal, promising(chaosPromise, 1)...), s.injected(t, cutting, "--proxy-arg="+quickHeartbeat), s.manifest(t, unfenced))
	fenced := []*subject{
		s.postgresSubject(t, "auto with witnesses", staging, auto),
		s.mariadbSubject(t, "detach", cutting, byDetach),
		s.logSubject(t, "auto", minimal, auto),
		s.logSubject(t, "manual", staging),
	}
	control := s.controlSubject(t)
	c := &chaos{T: t, site: s, random: rand.New(rand.NewPCG(*chaosSeed, 0)), fenced: fenced, subjects: append(fenced, control)}
	c.recover()

	began, rounds := time.Now(), 0
	for ; len(c.faults) < *chaosFaults || rounds < roundsForTheControl && !control.hadTwoWriters(t); rounds++ {
		c.round()
		c.recover()
	}
	ended := time.Now()

	var panels []history.Panel
	for _, subject := range c.subjects {
		rows, lost := subject.countRows()
		writes := subject.acknowledged(t)
		subject.mu.Lock()
		h, evidence := subject.history, fmt.Sprint(subject.evidence)
		subject.mu.Unlock()
		h.Turns, h.Rows, h.Lost = writes.Turns(), rows, lost
		summary := fmt.Sprintf("%s: %d handovers, %d of %d acknowledged rows lost", subject.title, h.Handovers(), lost, rows)
		t.Log(summary, evidence)
		panels = append(panels, history.Panel{Title: summary, Spans: history.SpansOf(writes)})

		if subject == control {
			if !control.hadTwoWriters(t) {
				t.Errorf("the control had no two writers in %d rounds, so these faults prove nothing", rounds)
			}
		} else if err := errors.Join(h.Judge(rounds), subject.bytesInTurn(h.Turns)); err != nil {
			t.Errorf("%s, seed %d: %v\ngrants %v\nreleases %v\nturns %v", subject.title, *chaosSeed, err, h.Grants, h.Releases, h.Turns)
		}
	}
	var nodes []string
	for _, node := range s.Nodes {
		nodes = append(nodes, node.Name)
	}
	picture := filepath.Join(checkout, ".artifacts", "chaos.svg")
	must(t, os.MkdirAll(filepath.Dir(picture), 0o755))
	must(t, os.WriteFile(picture, []byte(history.Timeline(began, ended, nodes, c.faults, panels)), 0o644))
	t.Logf("%d faults in %s; the timeline is %s", len(c.faults), ended.Sub(began).Round(time.Second), picture)
}

// hadTwoWriters judges an unfenced volume, where every pod that writes counts as granted.
func (v *subject) hadTwoWriters(t *testing.T) bool {
	h := history.Volume{Turns: v.acknowledged(t).Turns()}
	h.GrantEveryMount()
	return errors.Is(h.Judge(0), history.ErrNotExclusive)
}

// bytesInTurn checks the disk's own log, which also has what page caches and unmounts wrote.
// A node may mount without its pod ever writing, so the disk can show more turns, but none inside another node's.
func (v *subject) bytesInTurn(turns []writelog.Turn) error {
	for _, bytes := range v.disk.Turns() {
		if i := slices.IndexFunc(turns, func(turn writelog.Turn) bool {
			return turn.Node != bytes.Node && bytes.First.Before(turn.Last) && bytes.Last.After(turn.First) && turn.LongestPause < noticeablePause
		}); i >= 0 {
			return fmt.Errorf("the disk got %s, during %s", bytes, turns[i])
		}
	}
	return nil
}

func (s *site) newSubject(t *testing.T, name, title string, d driver, f format, options ...pvOption) *subject {
	v := &subject{volume: s.newVolume(t, name, d, f, options...), title: title, evidence: map[lease.Evidence]int{}}
	var follower sync.WaitGroup
	t.Cleanup(follower.Wait)
	follower.Go(func() {
		lease.Follow(t.Context(), s.store, lease.Filter{Name: v.key.Name()}, func(change lease.Change) {
			v.mu.Lock()
			defer v.mu.Unlock()
			for _, r := range change.Records {
				record, err := lease.Decode[lease.Volume](r)
				if err != nil {
					t.Error(err)
				}
				seen := len(v.history.Releases)
				if v.history.Observe(record, time.Now()); len(v.history.Releases) > seen {
					v.evidence[record.LastRelease.Evidence]++
				}
			}
		}, func(error) {})
	})
	return v
}

func (s *site) postgresSubject(t *testing.T, failover string, d driver, options ...pvOption) *subject {
	v := s.newSubject(t, "postgres", "PostgreSQL on ext4, "+failover, d, ext4, options...)
	s.deployOne(t, v.postgresPod(stubborn, withWriter, grace(2)))
	load := v.startLoad(t)
	var server writelog.Writer
	v.awaitWork = func() { server = load.awaitRows(t, 5) }
	v.countRows = func() (int, int) {
		stored, acknowledged := load.finish(t, server)
		return len(acknowledged), len(writelog.Lost(stored, acknowledged))
	}
	return v
}

func (s *site) mariadbSubject(t *testing.T, failover string, d driver, options ...pvOption) *subject {
	v := s.newSubject(t, "mariadb", "MariaDB on XFS, "+failover, d, xfs, options...)
	s.deployOne(t, v.writerPod(v.name, stubborn, withWriter, running(mariadbScript), grace(2)))
	load := v.startMariaDBLoad(t)
	v.awaitWork = func() { load.awaitRows(t, 5) }
	v.countRows = func() (int, int) { return load.finish(t) }
	return v
}

func (s *site) logSubject(t *testing.T, failover string, d driver, options ...pvOption) *subject {
	return s.newSubject(t, failover, "A log on ext4, "+failover, d, ext4, options...).keepingALog(t, grace(2))
}

// The control is a plain log, because a database would not outlive its first two writers, and the run would have no more to show.
func (s *site) controlSubject(t *testing.T) *subject {
	return s.newSubject(t, "control", "Unfenced, a log on a shared directory", unfenced, directory).keepingALog(t, grace(8))
}

func (v *subject) keepingALog(t *testing.T, option podOption) *subject {
	v.site.deployOne(t, v.writerPod(v.name, stubborn, option))
	v.awaitWork = func() { v.awaitWriter(t) }
	v.countRows = func() (int, int) {
		acknowledged := v.acknowledged(t)
		return len(acknowledged), len(writelog.Lost(v.stored(t), acknowledged))
	}
	return v
}
