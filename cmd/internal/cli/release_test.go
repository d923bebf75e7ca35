package cli

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"

	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

const releaseData = "release data -n db --reason test --fencing-token 1773478548000"

func holdOnN1(s *stage, claims ...string) {
	s.wrapped("n1", "n2")
	for _, claim := range claims {
		s.claim("db/" + claim)
		s.createPod("db/"+claim+"-0", "n1", claim)
		s.hold("db/"+claim, "db/"+claim+"-0", "n1")
	}
}

func (s *stage) mustStillHold(claim string) {
	s.t.Helper()
	if v := s.volume(claim); v.Hold == nil {
		s.t.Fatalf("%s was released: %+v", claim, v.LastRelease)
	}
}

func releaseAsksALiveNodeToSeal(s *stage) {
	holdOnN1(s, "data", "slow")
	s.note("n1", lease.Note{Kind: lease.NoteSealed, Volume: subjectOf("db/slow").Name(), Detail: "the flush hangs"})
	s.beat("n1", func(ctx context.Context, _ *lease.Node) error {
		v, err := lease.Get[lease.Volume](ctx, s.store, subjectOf("db/data").Name())
		if err == nil && v.Hold != nil && v.Hold.Seal != nil {
			_, err = lease.Put(ctx, s.store, v.Released(*v.Hold.Seal, stageTime))
		}
		return err
	})
	s.play("release-live")
	want := lease.Grounds{Evidence: lease.EvidenceOperator, Reason: "kubelet hangs", By: "admin"}
	if got := s.volume("db/data").LastRelease; got == nil || got.Grounds != want {
		s.t.Errorf("the release on record is %+v, want %+v", got, want)
	}
	s.mustStillHold("db/slow")
	if s.hasPod("db/data-0") || !s.hasPod("db/slow-0") {
		s.t.Error("want only the pod of the released volume removed")
	}
	s.proxy("n1", func(n *lease.Node) { n.Mode = lease.ModeObserve })
	s.expect("release --node n1 --reason test --yes", 1, "is in observe mode")
}

func releaseTakesFromASilentNodeOnlyOnOnesWord(s *stage) {
	s.expect("release --node n1 --reason test --yes --node-is-off", 1, "check --store, --lease-namespace")
	holdOnN1(s, "data", "logs", "queue")
	s.expect("release --node n11 --reason test --yes --node-is-off", 1, `no proxy on node "n11" has a record`)
	s.silence("n1")
	s.hold("db/elsewhere", "db/other", "n2")
	s.play("release-silent")
	s.mustStillHold("db/elsewhere")
	proxy, err := lease.Get[lease.Node](s.t.Context(), s.store, proxyKey("n1").Name())
	succeed(s.t, err)
	for _, claim := range []string{"db/data", "db/logs", "db/queue"} {
		if s.volume(claim).Hold != nil || !slices.Contains(proxy.Lost, subjectOf(claim).Name()) || s.hasPod(claim+"-0") {
			s.t.Errorf("want %s free, marked lost on its node, and its pod removed", claim)
		}
	}
	if !s.isTainted("n1") {
		s.t.Error("the node is not tainted")
	}

	s.hold("db/orphan", "db/other", "never-heard-of")
	s.expect("release --node never-heard-of --reason test --yes", 1, "--node-is-off")
	s.expect("release --node never-heard-of --reason test --yes --node-is-off", 0, "Released volume db/orphan")
}

func releaseStopsIfThingsChangeAtThePrompt(s *stage) {
	holdOnN1(s, "data")
	s.silence("n1")
	for refusal, meanwhile := range map[string]func(){
		"node n1 is not off":             func() { s.proxy("n1", func(n *lease.Node) { n.Beat++ }) },
		"has changed since it was shown": func() { s.hold("db/data", "db/data-0", "n1", func(v *lease.Volume) { v.Sequence++ }) },
	} {
		var out screen
		in, keyboard := io.Pipe()
		exited := make(chan int)
		go func() { exited <- s.runOn(s.t.Context(), &out, in, releaseData+" --node-is-off") }()
		leasetest.Eventually(s.t, "release asks", func() bool { return strings.Contains(out.String(), "Go ahead?") })
		meanwhile()
		_, err := io.WriteString(keyboard, "yes\n")
		succeed(s.t, errors.Join(err, keyboard.Close()))
		if code := <-exited; code != 1 || !strings.Contains(out.String(), refusal) {
			s.t.Errorf("exit code %d, want 1 and %q:\n%s", code, refusal, &out)
		}
		s.mustStillHold("db/data")
	}
}
