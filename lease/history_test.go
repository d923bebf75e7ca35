package lease_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

func heldAndReleased(v lease.Volume, grounds lease.Grounds) lease.Volume {
	now := time.Date(2026, 3, 14, 9, 0, 0, 123456789, time.UTC)
	v.Token = v.Token.Next(now)
	v.Hold = &lease.Hold{
		Node: "worker-12.example.org", Journal: lease.JournalID(strings.Repeat("j", 26)), Since: now,
		Writer: lease.Pod{Ref: lease.Ref{Namespace: "production", Name: "postgres-7c9f6d5b8-x2k4q"}, UID: lease.PodUID(strings.Repeat("u", 36))},
	}
	return v.Released(grounds, now)
}

var handover = lease.Grounds{Evidence: lease.EvidenceUnmounted}

func TestRestartsDoNotPushAFailoverOutOfTheHistory(t *testing.T) {
	failover := lease.Grounds{Evidence: lease.EvidenceOperator, By: "admin", Reason: "powered off"}
	v := heldAndReleased(lease.Volume{}, failover)
	for range 100 {
		v = heldAndReleased(v, handover)
	}
	if got := v.History.Interventions; len(got) != 1 || got[0].Grounds != failover || got[0].Since.IsZero() {
		t.Errorf("the interventions are %+v", got)
	}
	if got := v.History.Handovers; len(got) != 6 || got[5].Token != v.LastRelease.Token-1 || got[0].Token != v.LastRelease.Token-6 {
		t.Errorf("the handovers before token %d are %+v", v.LastRelease.Token, got)
	}
}

func TestAReleaseLeavesTheHistoryOfItsOriginalAlone(t *testing.T) {
	var v lease.Volume
	for range 4 {
		v = heldAndReleased(v, handover)
	}
	before := fmt.Sprint(*v.History)
	heldAndReleased(v, handover)
	if after := fmt.Sprint(*v.History); after != before {
		t.Errorf("got %s, want %s", after, before)
	}
}

// docs/commands.md states these sizes.
func TestAFullHistoryIsSmall(t *testing.T) {
	var v lease.Volume
	var c lease.Cluster
	for range 100 {
		v = heldAndReleased(heldAndReleased(v, handover), lease.Grounds{Evidence: lease.EvidencePromiseRanOut})
		c = c.WithOrder(lease.Order{At: v.LastRelease.At, Command: "maintenance start --for 1h0m0s", By: "system:admin", Reason: "upgrade to the next release"})
	}
	volume, err := lease.Encode(v)
	if size := len(volume.Fields["state"]); err != nil || size > 4500 {
		t.Errorf("the volume's record has %d bytes: %v", size, err)
	}
	cluster, err := lease.Encode(c)
	if size := len(cluster.Fields["state"]); err != nil || size > 2500 || len(c.Orders) != 16 {
		t.Errorf("the cluster's record has %d bytes, with %d orders: %v", size, len(c.Orders), err)
	}
}
