// Package doctor checks an installation of csi-fence, and gives the remedy for each finding.
package doctor

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/leader"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/shell"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// Run implements admin.Client.Doctor.
func Run(ctx context.Context, c *client.Client) (finding.List, error) {
	in, err := read(ctx, c)
	if err != nil {
		return nil, err
	}
	return examine(in), nil
}

func examine(in installation) finding.List {
	e := examination{installation: in, judge: verdict.NewJudge(in.facts)}
	e.checkController()
	e.checkSelectors()
	e.checkDrivers()
	e.checkDaemonSets()
	e.checkRights()
	e.checkAdmissionPolicies()
	e.checkWatchdogs()
	e.checkWitnesses()
	e.checkStore()
	return e.Sorted()
}

// examination decides from what was read, and does no I/O.
type examination struct {
	installation
	finding.List
	judge *verdict.Judge
}

func (e *examination) checkController() {
	switch e.controller {
	case leader.NeverRan:
		e.Add(finding.Problem, "no-controller", "no controller is installed, so no volume leaves a lost node by itself, and nothing reports metrics for the cluster").
			AddStep("Install the chart. If it is in another namespace than " + e.namespace + ", pass --lease-namespace.")
	case leader.Stopped:
		e.Add(finding.Problem, "no-controller", "no controller is running, so no volume leaves a lost node by itself, and the webhook lets no driver pod start").
			AddStep("See why its pods do not run:", shell.Kubectl(e.namespace, "describe", "deployment", controllerName)...)
	case leader.Unknown:
		e.Add(finding.Warning, "unseen", "you may not read the controller's Lease, so it is not known whether a controller runs").
			AddStep("Repeat this with the Role csi-fence-reader.")
	case leader.Running:
	}
}

// checkDrivers goes by the proxies' own records, so it also finds a sidecar that is there and does not run.
func (e *examination) checkDrivers() {
	byDriver := map[string][]verdict.Proxy{}
	for _, p := range e.judge.Proxies() {
		byDriver[p.Driver] = append(byDriver[p.Driver], p)
	}
	if !slices.ContainsFunc(e.judge.Proxies(), func(p verdict.Proxy) bool { return p.Wrapped }) {
		e.Add(finding.Problem, "nothing-wrapped", "no driver has a proxy on any node, so nothing is fenced").
			AddStep("Find the drivers to list in the chart's values. If there is none, see docs/local-driver.md:", "csi-fence", "doctor", "--print-values")
	}
	for _, driver := range slices.Sorted(maps.Keys(byDriver)) {
		nodesWhere := func(applies func(verdict.Proxy) bool) (nodes []string) {
			for _, p := range byDriver[driver] {
				if applies(p) {
					nodes = append(nodes, p.Node)
				}
			}
			return nodes
		}
		if len(nodesWhere(func(p verdict.Proxy) bool { return p.Wrapped })) == 0 {
			e.reportUnwrappedDriver(driver)
			continue
		}
		if nodes := nodesWhere(func(p verdict.Proxy) bool { return !p.Wrapped && !p.Windows }); len(nodes) > 0 {
			e.Add(finding.Problem, "unwrapped", "driver %s is not wrapped on %s, so a second writer can mount its volumes there", driver, verdict.Some("node", nodes)).
				AddStep("Find the driver's pod on that node. Delete it if it has no csi-fence container, or else read that container's log:", podsOn(nodes[0])...)
		}
		if nodes := nodesWhere(func(p verdict.Proxy) bool { return p.State == verdict.Silent }); len(nodes) > 0 {
			e.Add(finding.Problem, "silent", "the proxy of driver %s sends no heartbeats on %s", driver, verdict.Some("node", nodes)).
				AddStep("Check that the node is up, and read the log of the csi-fence container there:", podsOn(nodes[0])...)
		}
		if nodes := nodesWhere(func(p verdict.Proxy) bool { return p.Wrapped && p.Mode != lease.ModeEnforce }); len(nodes) > 0 {
			e.Add(finding.Warning, "observing", "driver %s only observes on %s, so it refuses no second writer", driver, verdict.Some("node", nodes)).
				AddStep("When you are ready:", "csi-fence", "mode", "enforce", "--driver", driver)
		}
	}
}

// reportUnwrappedDriver spares a driver that has no volumes to fence, such as one that mounts secrets.
func (e *examination) reportUnwrappedDriver(driver string) {
	if !slices.ContainsFunc(e.facts.PVs, func(pv *corev1.PersistentVolume) bool { return pv.Spec.CSI != nil && pv.Spec.CSI.Driver == driver }) {
		e.Add(finding.Info, "unwrapped-driver", "driver %s is not wrapped, and has no PV", driver)
		return
	}
	e.Add(finding.Warning, "unwrapped-driver", "driver %s is not wrapped on any node, so its volumes are not fenced", driver).
		AddStep("Add its entry to the chart's values, and then restart its DaemonSet:", "csi-fence", "doctor", "--print-values")
}

func podsOn(node string) []string {
	return []string{"kubectl", "get", "pods", "-A", "--field-selector", "spec.nodeName=" + node}
}

func (e *examination) checkRights() {
	for _, account := range slices.SortedFunc(maps.Keys(e.denied), byName) {
		e.Add(finding.Problem, "missing-right", "service account %s may not %s", account, listed(e.denied[account])).
			AddStep("Upgrade the chart with this account in drivers[].serviceAccount, or apply all that csi-fence inject prints. Both restore the Roles.")
	}
}

func (e *examination) checkAdmissionPolicies() {
	if e.controller == leader.NeverRan {
		return
	}
	for _, policy := range []struct{ name, without string }{
		{"csi-fence-records", "any node's proxy can overwrite the records of another node"},
		{"csi-fence-deletion", "the namespace with the records can be deleted by mistake"},
		{"csi-fence-attachments", "failover detach is not safe: a volume can be attached to its old node again"},
	} {
		if !e.enforcedPolicies[policy.name] {
			e.Add(finding.Warning, "no-admission-policy", "the admission policy %s is missing or not enforced, so %s", policy.name, policy.without).
				AddStep("Upgrade the chart with admissionPolicy: true.")
		}
	}
}

func (e *examination) checkStore() {
	for _, damage := range e.facts.Records.Damaged {
		e.Add(finding.Problem, "damaged", "%v", damage).AddStep("See which volume it stops, and how to repair it:", "csi-fence", "status", "-A")
	}
	if e.uncompacted {
		e.Add(finding.Problem, "uncompacted", "nobody compacts the etcd store, and it will refuse all writes once it is full").
			AddStep("Start its members with --auto-compaction-retention=1h.")
	}
}
