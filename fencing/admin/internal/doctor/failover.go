package doctor

import (
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/shell"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// nodesByDriver calls report once for each driver that has running proxies to which a finding applies.
func (e *examination) nodesByDriver(applies func(lease.Node) bool, report func(driver, nodes string)) {
	nodes := map[string][]string{}
	for _, n := range verdict.Running(e.facts.Records.Nodes, e.facts.Silent) {
		if applies(n) {
			nodes[n.Driver] = append(nodes[n.Driver], n.Node)
		}
	}
	for _, driver := range slices.Sorted(maps.Keys(nodes)) {
		report(driver, verdict.Some("node", nodes[driver]))
	}
}

// wantsAuto reports whether anybody has asked for failover auto for the proxy's driver.
func (e *examination) wantsAuto(n lease.Node) bool {
	asks := func(object metav1.ObjectMeta) bool {
		failover, _ := lease.ParseFailover(object.Annotations[fencing.FailoverAnnotation])
		return failover == lease.FailoverAuto
	}
	for _, class := range e.facts.Classes {
		if class.Provisioner == n.Driver && asks(class.ObjectMeta) {
			return true
		}
	}
	return n.Defaults.Failover == lease.FailoverAuto || slices.ContainsFunc(e.facts.PVs, func(pv *corev1.PersistentVolume) bool {
		return pv.Spec.CSI != nil && pv.Spec.CSI.Driver == n.Driver && asks(pv.ObjectMeta)
	})
}

func (e *examination) checkWatchdogs() {
	for _, fault := range []struct {
		applies      func(lease.Node) bool
		what, remedy string
	}{
		{
			func(n lease.Node) bool { return !n.Watchdog }, "it has no watchdog",
			"Load a watchdog module on the node, and name its device in the chart's proxy.watchdog or with inject --watchdog.",
		},
		{
			func(n lease.Node) bool { return n.NoPromise == lease.ObstacleWatchdogBusy }, "another program has the watchdog open",
			"Give this driver a watchdog device of its own. systemd opens one if RuntimeWatchdogSec is set.",
		},
		{
			func(n lease.Node) bool { return n.CannotSeal }, "it cannot stop a pod's writes",
			"Run the pods in cgroup v2, on Linux 5.14 or later.",
		},
	} {
		e.nodesByDriver(func(n lease.Node) bool { return e.wantsAuto(n) && fault.applies(n) }, func(driver, nodes string) {
			e.Add(finding.Problem, "no-watchdog", "volumes of driver %s ask for failover auto, and do not get it on %s: %s", driver, nodes, fault.what).AddStep(fault.remedy)
		})
	}
	e.nodesByDriver(func(n lease.Node) bool { return e.wantsAuto(n) && n.Watchdog && n.Virtual }, func(driver, nodes string) {
		e.Add(finding.Warning, "virtual-watchdog", "driver %s uses the watchdog of a virtual machine on %s. A paused VM pauses its watchdog, so failover auto can give two writers", driver, nodes).
			AddStep("Use failover detach or manual, unless nothing ever pauses these machines. docs/node-loss.md compares them.")
	})
}

// checkWitnesses goes by records and NetworkPolicies. Proxies send to their witnesses only in an outage, so nothing shows another firewall.
func (e *examination) checkWitnesses() {
	live := map[lease.NodeKey]bool{}
	for _, n := range e.facts.Records.Nodes {
		live[n.NodeKey] = !n.Stopped && !e.facts.Silent(n)
	}
	e.nodesByDriver(func(n lease.Node) bool { return n.Promise != nil && n.Witnessed == nil }, func(driver, nodes string) {
		e.Add(finding.Warning, "no-witnesses", "driver %s has no witnesses on %s, so an outage of the store stops the auto volumes there", driver, nodes).
			AddStep("Set the chart's proxy.witnessPort, or inject --witness-port, for all the driver's nodes. docs/witnesses.md says how many it needs.")
	})
	e.nodesByDriver(func(n lease.Node) bool {
		return n.Witnessed != nil && slices.ContainsFunc(n.Witnessed.Witnesses, func(w lease.Peer) bool { return !live[w.NodeKey] })
	}, func(driver, nodes string) {
		e.Add(finding.Warning, "witness-unreachable", "driver %s has witnesses on %s that send no heartbeats", driver, nodes).
			AddStep("Bring those nodes back, or wait for the controller to replace them:", "csi-fence", "status", "--nodes")
	})
	closed := map[lease.Ref][]string{}
	for _, n := range verdict.Running(e.facts.Records.Nodes, e.facts.Silent) {
		if policy, isClosed := e.closes(n); isClosed {
			closed[policy] = append(closed[policy], n.Node)
		}
	}
	for _, policy := range slices.SortedFunc(maps.Keys(closed), byName) {
		e.Add(finding.Problem, "witness-unreachable", "NetworkPolicy %s closes the witness port on %s, and no other policy opens it", policy, verdict.Some("node", closed[policy])).
			AddStep("Upgrade the chart with witnessNetworkPolicy: true, or open that UDP port to the driver's pods:", shell.Kubectl(policy.Namespace, "edit", "networkpolicy", policy.Name)...)
	}
}

// closes returns a policy that isolates the proxy's pod, if no policy lets the driver's other pods reach its witness port, or lets it reach theirs.
func (e *examination) closes(n lease.Node) (lease.Ref, bool) {
	address, err := netip.ParseAddrPort(n.Endpoint.Address)
	i := slices.IndexFunc(e.pods, func(pod *corev1.Pod) bool {
		return !pod.Spec.HostNetwork && pod.Spec.NodeName == n.Node && len(sidecarsOf(pod.Spec)) > 0 && pod.Status.PodIP == address.Addr().String()
	})
	if err != nil || i < 0 {
		return lease.Ref{}, false
	}
	pod := e.pods[i]
	for _, direction := range []networkingv1.PolicyType{networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress} {
		isolating := slices.DeleteFunc(slices.Clone(e.networkPolicies), func(p *networkingv1.NetworkPolicy) bool {
			return p.Namespace != pod.Namespace || !selects(&p.Spec.PodSelector, pod.Labels) || !slices.Contains(p.Spec.PolicyTypes, direction)
		})
		if len(isolating) > 0 && !slices.ContainsFunc(isolating, func(p *networkingv1.NetworkPolicy) bool { return opens(p, direction, pod, address) }) {
			return lease.Ref{Namespace: pod.Namespace, Name: isolating[0].Name}, true
		}
	}
	return lease.Ref{}, false
}

// opens lets the pod stand for its peers, which have the same labels and port.
func opens(policy *networkingv1.NetworkPolicy, direction networkingv1.PolicyType, pod *corev1.Pod, address netip.AddrPort) bool {
	port := int32(address.Port())
	allows := func(peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) bool {
		return (len(peers) == 0 || slices.ContainsFunc(peers, func(peer networkingv1.NetworkPolicyPeer) bool { return includes(peer, pod, address.Addr()) })) &&
			(len(ports) == 0 || slices.ContainsFunc(ports, func(p networkingv1.NetworkPolicyPort) bool {
				return p.Protocol != nil && *p.Protocol == corev1.ProtocolUDP &&
					(p.Port == nil || p.Port.IntVal == port || p.EndPort != nil && p.Port.IntVal <= port && port <= *p.EndPort)
			}))
	}
	if direction == networkingv1.PolicyTypeEgress {
		return slices.ContainsFunc(policy.Spec.Egress, func(rule networkingv1.NetworkPolicyEgressRule) bool { return allows(rule.To, rule.Ports) })
	}
	return slices.ContainsFunc(policy.Spec.Ingress, func(rule networkingv1.NetworkPolicyIngressRule) bool { return allows(rule.From, rule.Ports) })
}

// includes knows a namespace only by its name, so a peer that selects it by another label counts as missing it.
func includes(peer networkingv1.NetworkPolicyPeer, pod *corev1.Pod, ip netip.Addr) bool {
	if peer.IPBlock != nil {
		block, err := netip.ParsePrefix(peer.IPBlock.CIDR)
		return err == nil && block.Contains(ip)
	}
	return selects(peer.PodSelector, pod.Labels) && selects(peer.NamespaceSelector, labels.Set{corev1.LabelMetadataName: pod.Namespace})
}

// selects takes a missing selector for one that selects all.
func selects(selector *metav1.LabelSelector, set labels.Set) bool {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	return selector == nil || err == nil && parsed.Matches(set)
}
