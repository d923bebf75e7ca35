package cli

import (
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

func aFilesystemThatStaysOpenIsExplained(s *stage) {
	const opener = `process 812 ("tail") of pod web/logger`
	s.wrapped("n1", "n2")
	s.beat("n1")
	s.beat("n2")
	s.claim("db/data")
	s.createPod("db/pg-1", "n2", "data")
	s.hold("db/data", "db/pg-0", "n1")
	s.note("n1", lease.Note{
		Kind: lease.NoteReleasing, Volume: subjectOf("db/data").Name(), Since: ago(time.Minute), Detail: "it is unmounted, and still open in " + opener,
	})
	// The controller asks for no seal while the holder is releasing.
	s.expectNone("explain pg-1 -n db", 0, []string{opener, "stop it"}, "has it sealed", "csi-fence release")
	s.expect("check", exitNo, opener, "stop it")
	s.expect("status -n db", 0, opener)
	s.expect("status --nodes", 0, opener)
}

func aNodeThatStaysTaintedIsExplained(s *stage) {
	s.controller()
	s.wrapped("n1", "n2", "n3")
	s.beat("n1")
	s.beat("n2")
	s.unreachable("n3")
	s.claim("db/data")
	s.claim("db/logs")
	s.hold("db/data", "db/pg-0", "n1")
	s.hold("db/logs", "db/pg-0", "n1")
	// This volume's claim was deleted after the failover.
	gone := s.hold("db/gone", "db/old", "n2", func(v *lease.Volume) {
		*v = v.Released(lease.Grounds{Evidence: lease.EvidenceDeclaredDead}, ago(time.Hour))
	})
	s.proxy("n2", func(n *lease.Node) { n.Lost = []lease.Name{subjectOf("db/data").Name(), gone.Name()} })
	s.proxy("n3", func(n *lease.Node) { n.Lost = []lease.Name{subjectOf("db/logs").Name()} })
	for _, name := range []lease.Name{subjectOf("db/data").Name(), gone.Name()} {
		s.note("n2", lease.Note{Kind: lease.NoteReleasing, Volume: name, Since: ago(time.Hour), Detail: "NodeUnstageVolume fails with Internal"})
	}
	s.taint("n2", lostTaint)
	s.createPod("db/unplaced", "", "data")
	s.expect("status -A --node n2", 0, "gone ")
	s.expect("explain unplaced -n db", 0, "node n2 is tainted", "fails with Internal")
	s.play("tainted")
}
