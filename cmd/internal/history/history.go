// Package history says who held each volume when, from what its record keeps.
package history

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// Report is the history of some volumes, and the orders that applied to all of them.
type Report struct {
	Volumes []Volume      `json:"volumes"`
	Orders  []lease.Order `json:"orders"`
	// Warnings name the records that cannot be read.
	Warnings []string `json:"warnings,omitempty"`
}

// Volume is the holds of one volume, oldest first.
type Volume struct {
	lease.Subject
	Holds []Hold `json:"holds"`
}

// Hold is one holder's time with a volume.
type Hold struct {
	Token lease.Token `json:"token"`
	Node  string      `json:"node"`
	Pods  lease.Users `json:"pods"`
	// Since is zero if an older csi-fence made the release.
	Since time.Time `json:"since,omitzero"`
	// Until and Ended are missing for the present holder.
	Until time.Time      `json:"until,omitzero"`
	Ended *lease.Grounds `json:"ended,omitempty"`
}

// Read returns the history of the volumes that claim selects. An empty namespace or name selects all.
func Read(ctx context.Context, store lease.Store, claim lease.Ref) (Report, error) {
	volumes, damagedVolumes, err := lease.List[lease.Volume](ctx, store)
	if err != nil {
		return Report{}, err
	}
	clusters, damagedClusters, err := lease.List[lease.Cluster](ctx, store)
	if err != nil {
		return Report{}, err
	}
	report := Report{Volumes: []Volume{}, Orders: []lease.Order{}}
	for _, v := range volumes {
		if selects(claim, v.Subject) {
			report.Volumes = append(report.Volumes, Volume{Subject: v.Subject, Holds: holdsOf(v)})
		}
	}
	slices.SortFunc(report.Volumes, func(a, b Volume) int { return cmp.Or(cmp.Compare(a.String(), b.String()), cmp.Compare(a.ID, b.ID)) })
	for _, cluster := range clusters {
		report.Orders = append(report.Orders, cluster.Orders...)
	}
	for _, damage := range slices.Concat(damagedClusters, damagedVolumes) {
		report.Warnings = append(report.Warnings, damage.Error())
	}
	return report, nil
}

// selects finds a volume that has no claim by its PV or its ID.
func selects(claim lease.Ref, v lease.Subject) bool {
	if v.Claim.Name == "" && claim.Name != "" {
		return claim.Name == v.PV || claim.Name == v.ID
	}
	return (claim.Namespace == "" || claim.Namespace == v.Claim.Namespace) && (claim.Name == "" || claim.Name == v.Claim.Name)
}

func holdsOf(v lease.Volume) []Hold {
	var releases []lease.Release
	if v.History != nil {
		releases = slices.Concat(v.History.Handovers, v.History.Interventions)
	}
	// By token and not by time, since the nodes' clocks may differ.
	slices.SortStableFunc(releases, func(a, b lease.Release) int { return cmp.Compare(a.Token, b.Token) })
	if v.LastRelease != nil {
		releases = append(releases, *v.LastRelease)
	}
	holds := []Hold{}
	for _, r := range releases {
		holds = append(holds, Hold{Token: r.Token, Node: r.Node, Pods: lease.Hold{Writer: r.Writer, Others: r.Others}.Users(), Since: r.Since, Until: r.At, Ended: &r.Grounds})
	}
	if v.Hold != nil {
		holds = append(holds, Hold{Token: v.Token, Node: v.Hold.Node, Pods: v.Hold.Users(), Since: v.Hold.Since})
	}
	return holds
}
