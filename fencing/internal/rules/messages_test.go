package rules

import (
	"strings"
	"testing"

	"github.com/csi-fence/csi-fence/lease"
)

func TestARolloutIsCalledStuckOnlyIfItsOldPodIsKnownToStay(t *testing.T) {
	old := Pod{Pod: lease.Pod{Ref: lease.Ref{Namespace: "db", Name: "web-aaa-x"}, UID: "old"}}
	next := Pod{Pod: lease.Pod{Ref: lease.Ref{Namespace: "db", Name: "web-bbb-y"}, UID: "next"}, OwnerKind: "ReplicaSet", OwnerName: "web-bbb"}
	stopping := old
	stopping.Deleted = true
	for name, test := range map[string]struct {
		node    string
		pods    []Pod
		want    string
		forever bool
	}{
		"it runs here":          {"n1", []Pod{old, next}, "Recreate", true},
		"it is stopping here":   {"n1", []Pod{stopping, next}, "is stopping", false},
		"it was force-deleted":  {"n1", []Pod{next}, "is stopping", false},
		"it is on another node": {"n2", []Pod{next}, "Recreate", false},
	} {
		record := lease.Volume{Hold: &lease.Hold{Node: test.node, Writer: old.Pod}}
		got := HeldMessage(lease.Subject{}, record, next, Self{NodeKey: lease.NodeKey{Node: "n1"}, Pods: test.pods})
		if !strings.Contains(got, test.want) || strings.Contains(got, "forever") != test.forever {
			t.Errorf("%s: %s", name, got)
		}
	}
}
