package check

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/leader"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/proxies"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// judgeSafety leaves ages out of its findings, so that progress prints each of them once.
func judgeSafety(facts verdict.Facts, around surroundings, question Question) (Result, error) {
	drained := question.Drained
	known := slices.ContainsFunc(facts.CSINodes, func(n *storagev1.CSINode) bool { return n.Name == drained }) ||
		slices.ContainsFunc(facts.Records.Nodes, func(n lease.Node) bool { return n.Node == drained })
	if drained != "" && !known {
		return Result{}, fmt.Errorf("--drained %q: %w", drained, errNoSuchNode)
	}
	var f finding.List
	judge := verdict.NewJudge(facts)
	checkProxies(&f, judge.Proxies())
	checkController(&f, around.controller, facts, question.WithoutController)
	checkNodes(&f, around.nodes, judge.Proxies())
	for _, what := range around.unseen {
		f.Add(finding.Warning, "unseen", "you may not read %s", what)
	}
	for _, damage := range facts.Records.Damaged {
		f.Add(finding.Problem, "damaged", "%v", damage)
	}
	subjects := map[lease.Name]lease.Subject{}
	volumes := slices.SortedFunc(slices.Values(facts.Records.Volumes), func(a, b lease.Volume) int { return strings.Compare(a.String(), b.String()) })
	for _, v := range volumes {
		subjects[v.Name()] = v.Subject
		checkHold(&f, judge.Volume(v), drained)
	}
	for _, n := range verdict.Running(facts.Records.Nodes, facts.Silent) {
		for _, note := range n.Notes {
			volume := string(note.Volume)
			if subject, found := subjects[note.Volume]; found {
				volume = subject.String()
			}
			checkNote(&f, n.Node, volume, note)
		}
	}
	return Result{Safe: !f.Has(finding.Problem), Findings: f.Sorted()}, nil
}

func checkProxies(f *finding.List, all []verdict.Proxy) {
	byDriver := map[string][]verdict.Proxy{}
	for _, p := range all {
		byDriver[p.Driver] = append(byDriver[p.Driver], p)
	}
	if !slices.ContainsFunc(all, func(p verdict.Proxy) bool { return p.State != verdict.Absent }) {
		f.Add(finding.Problem, "unwrapped", "%s", proxies.NoneFound)
		return
	}
	for _, driver := range slices.Sorted(maps.Keys(byDriver)) {
		report := func(severity finding.Severity, code string, format string, applies func(verdict.Proxy) bool) {
			var nodes []string
			for _, p := range byDriver[driver] {
				if applies(p) {
					nodes = append(nodes, p.Node)
				}
			}
			if len(nodes) > 0 {
				f.Add(severity, code, format, driver, verdict.Some("node", nodes))
			}
		}
		if !slices.ContainsFunc(byDriver[driver], func(p verdict.Proxy) bool { return p.State != verdict.Absent }) {
			f.Add(finding.Warning, "unwrapped-driver", "driver %s is not wrapped, so its volumes are not fenced", driver)
			continue
		}
		report(finding.Problem, "unwrapped", "driver %s is not wrapped on %s", func(p verdict.Proxy) bool { return !p.Wrapped && !p.Windows })
		report(finding.Warning, "windows", "driver %s runs on Windows on %s, where csi-fence does not, so nothing is fenced there", func(p verdict.Proxy) bool { return p.Windows })
		report(finding.Problem, "silent", "the proxy of driver %s is silent on %s", func(p verdict.Proxy) bool { return p.State == verdict.Silent })
		for _, p := range byDriver[driver] {
			if p.Lost > 0 {
				f.Add(finding.Problem, "failing-over", "node %s has lost volumes of driver %s, and stays tainted until its proxy has cleaned up after them", p.Node, driver).AddTaintSteps(p)
			}
		}
		report(finding.Warning, "no-witnesses", "driver %s has auto volumes and no witnesses on %s, so an outage of the store stops the auto volumes there",
			func(p verdict.Proxy) bool { return p.Unwitnessed })
		report(finding.Warning, "observing", "driver %s only observes on %s", func(p verdict.Proxy) bool { return p.Wrapped && p.Mode != lease.ModeEnforce })
	}
}

// checkController only warns where the gate has always run without one, or the caller has stopped it.
func checkController(f *finding.List, state leader.State, facts verdict.Facts, onPurpose bool) {
	if !state.IsDown() {
		return
	}
	severity := finding.Warning
	needed := state == leader.Stopped || len(facts.Records.Cluster.Failover) > 0 ||
		slices.ContainsFunc(facts.Records.Volumes, func(v lease.Volume) bool { return v.Hold != nil && v.Hold.Policy.Failover != lease.FailoverManual })
	if needed && !onPurpose {
		severity = finding.Problem
	}
	f.Add(severity, "no-controller", "no controller is running, so no volume leaves a lost node by itself, and no maintenance window ends").
		AddStep("See why its pods do not run:", "kubectl", "get", "pods", "-A", "-l", "app.kubernetes.io/name=csi-fence,app.kubernetes.io/component=controller")
}

// checkNodes finds what a live proxy does not show. Kubernetes evicts the pods of a node with one of these taints.
func checkNodes(f *finding.List, nodes []*corev1.Node, all []verdict.Proxy) {
	for _, node := range nodes {
		i := slices.IndexFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
			return slices.Contains([]string{corev1.TaintNodeUnreachable, corev1.TaintNodeNotReady, corev1.TaintNodeOutOfService}, taint.Key)
		})
		what := "is not Ready"
		if i >= 0 {
			what = "has the taint " + node.Spec.Taints[i].Key
		} else if objects.IsReady(node) {
			continue
		}
		severity := finding.Warning
		if slices.ContainsFunc(all, func(p verdict.Proxy) bool { return p.Node == node.Name && p.State != verdict.Absent }) {
			severity = finding.Problem
		}
		f.Add(severity, "node-unreachable", "node %s %s", node.Name, what).AddStep("See since when, and why:", "kubectl", "describe", "node", node.Name)
	}
}

func checkHold(f *finding.List, c verdict.Claim, drained string) {
	if c.Holder == nil {
		return
	}
	if c.Holder.Node == drained {
		f.Add(finding.Problem, "not-drained", "volume %s is still held by %s", c.Subject(), c.Holder)
	}
	switch {
	case c.Holder.Stays != "":
		f.Add(finding.Problem, "stranded", "volume %s is held by %s, and has not moved, because %s", c.Subject(), c.Holder, c.WhyItStays()).AddStaySteps(*c.Holder).AddStrandedSteps(c)
	case c.Holder.Detaching():
		f.Add(finding.Problem, "failing-over", "volume %s is being detached from node %s", c.Subject(), c.Holder.Node).AddStaySteps(*c.Holder)
	case c.Holder.Proxy != verdict.Live:
		f.Add(finding.Problem, "stranded", "volume %s is held by %s, whose proxy is %s", c.Subject(), c.Holder, c.Holder.Proxy).AddStrandedSteps(c)
	case c.Holder.Seal != nil:
		f.Add(finding.Problem, "releasing", "node %s was asked to seal volume %s, and has not released it yet", c.Holder.Node, c.Subject())
	}
}

func checkNote(f *finding.List, node, volume string, note lease.Note) {
	switch note.Kind {
	case lease.NoteWaiting:
		waiting := f.Add(finding.Warning, "waiting", "%s on node %s waits for volume %s", finding.PodText(note.Pod), node, volume)
		if note.Pod.Name != "" {
			waiting.AddStep("To see why:", "csi-fence", "explain", note.Pod.Name, "-n", note.Pod.Namespace)
		}
	case lease.NoteTwoWriters:
		f.Add(finding.Problem, "two-writers", "volume %s has two writers: %s on node %s has no token", volume, finding.PodText(note.Pod), node).AddSecondWriterStep(note.Pod)
	default:
		f.Add(finding.Problem, string(note.Kind), "node %s reports volume %s as %s%s", node, volume, note.Kind, finding.Suffix(note.Detail)).AddNoteSteps(note.Kind, node)
	}
}
