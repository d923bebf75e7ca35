package cli

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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
	s.beat("n1", s.sealer("db/data", sealAndRelease))
	s.play("release-live")
	want := lease.Grounds{Evidence: lease.EvidenceOperator, Reason: "kubelet hangs", By: "admin"}
	if got := s.volume("db/data").LastRelease; got == nil || got.Grounds != want {
		s.t.Errorf("the release on record is %+v, want %+v", got, want)
	}
	s.mustStillHold("db/slow")
	if s.hasPod("db/data-0") || !s.hasPod("db/slow-0") {
		s.t.Error("want only the pod of the released volume removed")
	}
	// This proxy is slow to report its loss. Without an entry the controller would lift the taint at once.
	proxy, err := lease.Get[lease.Node](s.t.Context(), s.store, proxyKey("n1").Name())
	succeed(s.t, err)
	if want := []lease.Name{subjectOf("db/data").Name()}; !slices.Equal(proxy.Lost, want) {
		s.t.Errorf("the node has lost %v, want %v", proxy.Lost, want)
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

// sealer is a proxy that answers each request to seal a claim's volume.
func (s *stage) sealer(claim string, answer func(lease.Volume) lease.Volume) func(context.Context, *lease.Node) error {
	return func(ctx context.Context, _ *lease.Node) error {
		v, err := lease.Get[lease.Volume](ctx, s.store, subjectOf(claim).Name())
		if err == nil && v.Hold != nil && v.Hold.Seal != nil {
			_, err = lease.Put(ctx, s.store, answer(v))
		}
		return err
	}
}

func sealAndRelease(v lease.Volume) lease.Volume { return v.Released(*v.Hold.Seal, stageTime) }

func releaseKillsNobodyForASealThatCannotBe(s *stage) {
	holdOnN1(s, "btrfs", "data", "fuse")
	s.hold("db/btrfs", "db/btrfs-0", "n1", func(v *lease.Volume) { v.Hold.Policy.WhyManual = lease.ObstacleUnsealable })
	// Between two writers, the last release has the hold's own token.
	s.hold("db/fuse", "db/fuse-0", "n1", func(v *lease.Volume) { v.LastRelease = &lease.Release{Token: v.Token, Node: "n1", At: stageTime} })
	s.beat("n1", s.sealer("db/data", sealAndRelease), s.sealer("db/fuse", func(v lease.Volume) lease.Volume {
		v.Hold.Seal, v.Hold.SealDeclined = nil, lease.ObstacleUnsealable
		return v
	}))
	before := s.volume("db/btrfs")
	for _, what := range []string{"btrfs -n db --fencing-token " + stageToken.String(), "--node n1"} {
		s.expectNone("release "+what+" --reason test --yes --timeout 1s", 1, []string{"cannot be sealed", "kubectl -n db delete pod btrfs-0"}, "ower")
	}
	if s.volume("db/btrfs").Revision != before.Revision || s.volume("db/data").Hold == nil {
		s.t.Fatal("a release that was refused changed a record")
	}

	change(s, before.Name(), func(v *lease.Volume) { *v = v.Released(lease.Grounds{Evidence: lease.EvidenceUnmounted}, stageTime) })
	s.expectNone("release --node n1 --reason test --yes", 1,
		[]string{"Released volume db/data", "declined to seal volume db/fuse", "kubectl -n db delete pod fuse-0"}, "ower", "Released volume db/fuse")
	if !s.hasPod("db/fuse-0") {
		s.t.Error("the writer of the volume that stayed was removed")
	}
	s.expect("status fuse -n db", 0, "declined to seal")
}

func releaseCanBeCancelled(s *stage) {
	holdOnN1(s, "data", "logs")
	s.beat("n1")
	// waiting starts a release, and returns once its request is on the record.
	waiting := func(ctx context.Context) (output func() string) {
		var out screen
		exited := make(chan int)
		go func() { exited <- s.runOn(ctx, &out, nil, releaseData+" --yes") }()
		leasetest.Eventually(s.t, "release waits", func() bool { return strings.Contains(out.String(), "to seal.") })
		return func() string {
			if code := <-exited; code != 1 {
				s.t.Errorf("exit code %d, want 1:\n%s", code, &out)
			}
			return out.String()
		}
	}
	ctx, interrupt := context.WithCancel(s.t.Context())
	output := waiting(ctx)
	interrupt()
	s.requirePhrases(output(), "The request is still in force", "csi-fence release data -n db --cancel")
	asked := s.volume("db/data")
	if asked.Hold.Seal == nil {
		s.t.Fatal("the request went with the command")
	}
	s.play("release-cancel")
	if v := s.volume("db/data"); v.Hold.Seal != nil || v.Sequence != asked.Sequence+1 || v.Token != asked.Token {
		s.t.Errorf("after --cancel the record is %+v, with %+v", v, v.Hold)
	}
	if _, err := lease.Put(s.t.Context(), s.store, sealAndRelease(asked)); !errors.Is(err, lease.ErrConflict) {
		s.t.Errorf("a release that was decided before --cancel: %v", err)
	}

	output = waiting(s.t.Context())
	s.expect("release --node n1 --cancel", 0, "Withdrew the request to seal volume db/data")
	s.requirePhrases(output(), "was withdrawn")
	change(s, asked.Name(), func(v *lease.Volume) { *v = v.Released(lease.Grounds{Evidence: lease.EvidenceOperator}, stageTime) })
	s.expect("release data -n db --cancel", 1, "was released from node n1 already")
}

// reinstall gives a node a live proxy with a new journal, and leaves the old one's record behind.
func (s *stage) reinstall(node string) lease.NodeKey {
	s.silence(node)
	key := lease.NodeKey{Driver: stageDriver, Node: node, Journal: "reinstalled"}
	s.startProxy(key)
	return key
}

func releaseFreesWhatAReinstalledNodeLeftBehind(s *stage) {
	holdOnN1(s, "data", "logs", "fresh")
	key := s.reinstall("n1")
	s.hold("db/fresh", "db/fresh-0", "n1", func(v *lease.Volume) { v.Hold.Journal = key.Journal })
	s.play("release-reinstalled")
	if s.volume("db/data").Hold != nil || s.volume("db/logs").Hold != nil {
		s.t.Error("the earlier proxy still holds a volume")
	}
	if fresh := s.volume("db/fresh"); fresh.Hold == nil || fresh.Hold.Seal != nil {
		s.t.Errorf("the new proxy's volume was touched: %+v", fresh)
	}
	if !s.hasPod("db/data-0") || !s.hasPod("db/logs-0") || s.isTainted("n1") {
		s.t.Error("want the healthy node left untainted, with its pods")
	}
	events, err := s.kube.CoreV1().Events("db").List(s.t.Context(), metav1.ListOptions{FieldSelector: "reason=FenceReleased,involvedObject.name=logs"})
	if err != nil || len(events.Items) == 0 {
		s.t.Errorf("the release has no Event: %v", err)
	}
}

func releaseKnowsANodeIsOnByItsOtherProxy(s *stage) {
	holdOnN1(s, "data")
	s.silence("n1")
	other := lease.NodeKey{Driver: "nfs.csi.test", Node: "n1", Journal: "nfs"}
	s.startProxy(other)
	share := lease.Volume{Subject: lease.Subject{VolumeKey: lease.VolumeKey{Driver: other.Driver, ID: "share"}}, Token: 1, Hold: &lease.Hold{Node: "n1", Journal: other.Journal}}
	change(s, share.Name(), func(v *lease.Volume) { *v = share })
	for _, line := range []string{releaseData, "release --node n1 --reason test", "release --node n1 --reason test --node-is-off"} {
		s.expectNone(line+" --yes", 1, []string{"node n1 is on", "Bring that proxy back"}, "ower", "without --node-is-off")
	}
	s.mustStillHold("db/data")
	s.expect(releaseData+" --node-is-off --dry-run", 0, "warning: node n1 is on")
}
