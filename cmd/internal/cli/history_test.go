package cli

import (
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

func historyOutlivesRestarts(s *stage) {
	s.wrapped("n1")
	s.beat("n1", s.obey)
	s.claim("db/data-pg")
	s.claim("db/unused")
	at, token := ago(30*time.Hour), stageToken
	turn := func(node string, grounds *lease.Grounds) {
		s.hold("db/data-pg", "db/pg-0", node, func(v *lease.Volume) {
			v.Token, v.Hold.Since, at, token = token, at, at.Add(time.Hour), token+1
			if grounds != nil {
				*v = v.Released(*grounds, at)
			}
		})
	}
	turn("n2", &lease.Grounds{Evidence: lease.EvidenceOperator, By: "oncall", Reason: "powered off\x1b[2J by its BMC"})
	turn("n3", &lease.Grounds{Evidence: lease.EvidenceDetached, Reason: "the node was silent for 20s"})
	for range 20 {
		turn("n1", &lease.Grounds{Evidence: lease.EvidenceUnmounted})
	}
	turn("n1", nil)
	s.play("history")
	s.expect("history data-pg -n db -o json", 0, `"by": "oncall"`, `"command": "maintenance stop"`)
	s.damage(subjectOf("db/data-pg").Name())
	s.expect("history data-pg -n db", 2, "edited by hand")
}
