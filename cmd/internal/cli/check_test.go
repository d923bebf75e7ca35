package cli

import (
	"strings"
	"time"

	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

func checkNamesWhatIsUnderWay(s *stage) {
	s.controller()
	s.wrapped("n1", "n2")
	s.beat("n1")
	s.beat("n2")
	s.hold("db/data", "db/pg-0", "n1")
	s.waitOnN2("db/data", "db/pg-1")
	// What an earlier journal of a live node left behind is no silent node.
	earlier := lease.Node{NodeKey: lease.NodeKey{Driver: stageDriver, Node: "n1", Journal: "wiped"}, Interval: time.Hour, RenewedAt: ago(time.Hour)}
	change(s, earlier.Name(), func(n *lease.Node) { *n = earlier })
	s.play("check-safe")

	s.wrapped("n3")
	s.silence("n3")
	s.node("n4", stageDriver, "nfs.csi.test")
	s.hold("db/stranded", "db/mongo-0", "n3")
	s.hold("db/sealing", "db/redis-0", "n1", func(v *lease.Volume) { *v = v.AskedToSeal(lease.Grounds{Evidence: lease.EvidenceSealed}) })
	s.note("n2", lease.Note{Kind: lease.NoteTwoWriters, Volume: subjectOf("db/data").Name(), Pod: s.pod("db/pg-2")})
	s.note("n1", lease.Note{Kind: lease.NoteReleasing, Volume: subjectOf("db/data").Name(), Detail: "the driver has not answered"})
	s.proxy("n2", func(n *lease.Node) { n.Lost = []lease.Name{subjectOf("db/gone").Name()} })
	s.damage(s.hold("db/tampered", "db/etcd-0", "n1").Name())
	s.play("check-not-safe")
}

func checkBelievesNoClock(s *stage) {
	s.wrapped("n1")
	s.proxy("n1", func(n *lease.Node) { n.RenewedAt = ago(time.Hour) })
	stop := s.beat("n1")
	s.expect("check", 0, "Safe.")
	stop()
	s.proxy("n1", func(n *lease.Node) { n.RenewedAt, n.Interval = ago(-time.Hour), 50*time.Millisecond })
	s.expect("check", exitNo, "is silent on node n1")
}

func checkWaitsForADrain(s *stage) {
	s.wrapped("n1")
	s.beat("n1")
	held := s.hold("db/data", "db/pg-0", "n1")
	var out screen
	exited := make(chan int)
	go func() { exited <- s.runOn(s.t.Context(), &out, nil, "check --drained n1 --wait 5m") }()
	leasetest.Eventually(s.t, "check says what it waits for", func() bool { return strings.Contains(out.String(), "Waiting: volume db/data is still held") })
	change(s, held.Name(), func(v *lease.Volume) { *v = v.Released(lease.Grounds{Evidence: lease.EvidenceUnmounted}, stageTime) })
	if code := <-exited; code != 0 {
		s.t.Errorf("exit code %d:\n%s", code, &out)
	}
}

func verifyKnowsTheCurrentToken(s *stage) {
	s.wrapped("n1")
	for _, claim := range []string{"db/data", "db/free", "db/staged", "db/never", "db/tampered"} {
		s.claim(claim)
	}
	s.hold("db/data", "db/pg-0", "n1")
	s.hold("db/free", "db/old", "n1", func(v *lease.Volume) { *v = v.Released(lease.Grounds{Evidence: lease.EvidenceUnmounted}, stageTime) })
	s.hold("db/staged", "db/old", "n1", func(v *lease.Volume) { v.Hold.Writer = lease.Pod{} })
	s.damage(s.hold("db/tampered", "db/etcd-0", "n1").Name())
	s.play("verify")
}
