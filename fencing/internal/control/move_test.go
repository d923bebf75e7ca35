package control

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// recordingAPI is an API server that only records what breaking a deadlock asks of it.
type recordingAPI struct {
	Kubernetes
	denial          error
	tainted         bool
	deleted, events []string
}

func (a *recordingAPI) Announce(event cluster.Event) { a.events = append(a.events, event.Message) }

func (a *recordingAPI) SetTaint(_ context.Context, _ string, tainted bool) error {
	a.tainted = tainted
	return nil
}

func (a *recordingAPI) Delete(_ context.Context, pod rules.Pod) error {
	if a.denial == nil {
		a.deleted = append(a.deleted, pod.Name)
	}
	return a.denial
}

// deadlock has a pod on each of two nodes, and each needs the other's volume. The younger has no owner, so only the rival can give way.
func deadlock(rival string) (rules.Records, rules.View) {
	view := rules.View{Claims: map[lease.Ref]lease.Name{}}
	var volumes []lease.Volume
	var proxies []lease.Node
	for i, side := range []struct{ node, pod, owner, has, lacks string }{{"n1", rival, "ReplicaSet", "x", "y"}, {"n2", "bare", "", "y", "x"}} {
		v := lease.Volume{Subject: lease.Subject{VolumeKey: lease.VolumeKey{ID: side.has}}, Hold: &lease.Hold{Node: side.node}}
		volumes, view.Claims[lease.Ref{Name: side.has}] = append(volumes, v), v.Name()
		waiting := lease.Note{Kind: lease.NoteWaiting, Volume: lease.VolumeKey{ID: side.lacks}.Name()}
		proxies = append(proxies, lease.Node{NodeKey: v.HolderKey(), Mode: lease.ModeEnforce, Notes: []lease.Note{waiting}})
		view.Pods = append(view.Pods, rules.Pod{
			Pod:  lease.Pod{Ref: lease.Ref{Name: side.pod}, UID: lease.PodUID(side.pod)},
			Node: side.node, Created: time.Unix(int64(i), 0), Pending: true, OwnerKind: side.owner, Claims: []rules.ClaimUse{{Name: "x"}, {Name: "y"}},
		})
	}
	return rules.NewRecords(volumes, proxies, lease.Cluster{}, nil), view
}

// surveyor returns a function that lets time pass, and has the controller look at the deadlock again.
func surveyor(t *testing.T, api *recordingAPI) func(after time.Duration, rival string) {
	c := &Controller{Config: Config{Kubernetes: api, Log: slog.New(slog.DiscardHandler)}}
	c.Now = c.heartbeats.now
	return func(after time.Duration, rival string) {
		c.heartbeats.clock = c.heartbeats.clock.Add(after)
		r, view := deadlock(rival)
		view.Nodes = map[string]rules.Node{"n1": {Tainted: api.tainted}}
		c.moveWorkloads(t.Context(), r, view)
		c.breakCycles(t.Context(), r, view)
	}
}

func TestEachDeadlockOfAPodGetsItsOwnTimeAndEvent(t *testing.T) {
	api := &recordingAPI{}
	survey := surveyor(t, api)
	for i, round := range []struct {
		after       time.Duration
		rival       string
		wantDeleted []string
	}{
		{0, "first", nil},
		{cycleAfter - 1, "first", nil},
		{1, "first", []string{"first"}},
		{surveyEvery, "second", []string{"first"}},
		{cycleAfter - 1, "second", []string{"first"}},
		{1, "second", []string{"first", "second"}},
	} {
		survey(round.after, round.rival)
		if !slices.Equal(api.deleted, round.wantDeleted) || len(api.events) != len(round.wantDeleted) {
			t.Fatalf("round %d: %v are deleted, want %v with an Event each; the Events are %q", i, api.deleted, round.wantDeleted, api.events)
		}
	}
}

func TestADeniedDeletionIsReportedOnceAndLeavesNoTaint(t *testing.T) {
	api := &recordingAPI{denial: errors.New("denied by a webhook")}
	survey := surveyor(t, api)
	survey(0, "rival")
	for range 3 {
		survey(cycleAfter, "rival")
		survey(surveyEvery, "rival")
		if api.tainted || len(api.events) != 1 || !strings.Contains(api.events[0], api.denial.Error()) {
			t.Fatalf("tainted is %t, and the Events are %q", api.tainted, api.events)
		}
	}
}
