//go:build e2e

package e2e

import (
	"testing"
	"time"

	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/cluster"
	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
	"github.com/csi-fence/csi-fence/lease"
)

// In a manualScript, returning comes back from its partition, and dying loses power in it. The kubelet of stuck dies.
type manualScript struct {
	*script
	*site
	returning, dying, stuck, survivor       *cluster.Node
	struck, waited, healed, tainted, booted *moment
}

func TestManualFailover(t *testing.T) {
	t.Parallel()
	s := newSite(t, 4)
	m := &manualScript{script: &script{t: t}, site: s, returning: s.Nodes[0], dying: s.Nodes[1], stuck: s.Nodes[2], survivor: s.Nodes[3]}
	s.installController(t, m.survivor)
	// The proxies could promise, so that only the volumes' policy holds them back.
	s.install(t, s.injected(t, staging, promising(quickPromise, 0)...), s.injected(t, attaching, promising(quickPromise, 1)...))

	m.struck = m.at("n1 and n2 are cut off, and the kubelet of n3 dies", func() {
		m.returning.Partition(t)
		m.dying.Partition(t)
		m.stuck.StopKubelet(t)
	})
	m.waited = m.at("Kubernetes gives them up, and twice a promise's time passes", func() {
		for _, node := range s.Nodes[:3] {
			node.AwaitUnreachable(t)
		}
		time.Sleep(time.Until(m.struck.at.Add(2 * quickPromise.RunsOutAfter())))
	})
	m.healed = m.at("n1 is reachable again, and n2 loses power", func() {
		m.returning.Heal(t)
		m.dying.PowerOff(t)
	})
	m.tainted = m.at("n2 is declared dead", func() { s.kubectl(t, "taint", "node", m.dying.Name, outOfService) })
	m.booted = m.at("n2 boots, and the kubelet of n3 starts", func() {
		s.kubectl(t, "taint", "node", m.dying.Name, outOfService+"-")
		m.dying.Heal(t)
		m.dying.Boot(t)
		m.stuck.StartKubelet(t)
	})

	m.run("a force-deleted writer keeps its volume until its node returns", m.nodeReturns)
	m.run("an operator's release brings the workload back, and a stale one does nothing", m.operatorReleases)
	m.run("the out-of-service taint on a silent node brings the workload back", m.declaredDead)
	m.run("a writer that its dead kubelet cannot stop is sealed and then moved", m.kubeletDies)
	m.run("two replicas that each won one of two volumes do not deadlock", func(t *scenario) { m.deadlock(t, "one", staging) })
	m.run("nor do they with volumes of two drivers, which only the controller can part", func(t *scenario) {
		m.awaitEvent(t, m.deadlock(t, "two", attaching).Pod, "FenceDeadlock", "gives way")
	})
	m.run("pods that list each other's claim without mounting it are no deadlock", m.onlyLookDeadlocked)
	m.play()
	s.wantNoReset(t)
}

// outlastForceDelete runs a StatefulSet's pod on the node, and force-deletes it in the partition. It must write on, alone.
func (m *manualScript) outlastForceDelete(t *scenario, v *volume, node *cluster.Node) writelog.Writer {
	m.deployStateful(t, v.writerPod(v.name, preferring(node, m.survivor)))
	old := v.awaitWriter(t)
	token := v.awaitHolder(t, old).Token
	t.await(m.waited)
	m.awaitEvent(t, v.name, "FenceStranded", "held by pod "+namespace+"/"+old.Pod)
	m.awaitEvent(t, old.Pod, "FenceStranded", "--node-is-off")
	m.forceDelete(t, old.Pod)
	if v.key.Driver == attaching.Name {
		m.awaitEvent(t, old.Pod, "Multi-Attach")
	} else {
		m.awaitWaiter(t, v.name, old.Pod)
	}
	v.awaitWriting(t, old)
	if got := v.awaitHolder(t, old).Token; got != token {
		t.Errorf("the token went from %d to %d with no evidence", token, got)
	}
	return old
}

func (m *manualScript) nodeReturns(t *scenario) {
	v := m.newVolume(t, "returns", staging, ext4)
	old := m.outlastForceDelete(t, v, m.returning)
	t.await(m.tainted) // it need not hold up the others
	v.judge(t, old, v.awaitWriter(t, old))
	v.wantEvidence(t, lease.EvidenceUnmounted)
}

func (m *manualScript) operatorReleases(t *scenario) {
	v := m.newVolume(t, "released", attaching, xfs)
	old := m.outlastForceDelete(t, v, m.dying)
	release := []string{"release", v.name, "--fencing-token", v.record(t).Token.String(), "--reason", "its power is off", "--yes"}
	t.await(m.healed)
	if result := m.Try(t, "", binary, release...); result.Code == 0 || !containsAll(result.Stderr, []string{"--node-is-off"}) {
		t.Errorf("a release from a silent node needs the operator's word, but: %s", result)
	}
	v.awaitHolder(t, old)
	release = append(release, "--node-is-off")
	m.fence(t, release...)
	successor := v.awaitWriter(t, old)
	v.wantEvidence(t, lease.EvidenceOperator)

	if result := m.Try(t, "", binary, release...); result.Code == 0 {
		t.Errorf("a release with the old holder's token: %s", result)
	}
	t.await(m.booted)
	awaitCleanNode(t, m.dying, v)
	v.awaitHolder(t, successor)
	v.awaitWriting(t, successor)
	v.judge(t, old, successor)
}

func (m *manualScript) declaredDead(t *scenario) {
	v := m.newVolume(t, "declared-dead", attaching, ext4)
	old := m.outlastForceDelete(t, v, m.dying)
	t.await(m.tainted)
	successor := v.awaitWriter(t, old)
	v.wantEvidence(t, lease.EvidenceDeclaredDead)
	t.await(m.booted)
	awaitCleanNode(t, m.dying, v)
	v.judge(t, old, successor)
}

func (m *manualScript) kubeletDies(t *scenario) {
	v := m.newVolume(t, "kubelet-dies", staging, ext4)
	m.deployStateful(t, v.postgresPod(withWriter, preferring(m.stuck, m.survivor), grace(1)))
	load := v.startLoad(t)
	old := load.awaitRows(t, 5)
	t.await(m.waited)
	load.awaitRows(t, 5)
	m.delete(t, old.Pod) // as the taint manager does, after five minutes
	t.await(m.tainted)
	successor := load.awaitRows(t, 5, old)
	v.wantEvidence(t, lease.EvidenceSealed)
	t.await(m.booted)
	awaitCleanNode(t, m.stuck, v)
	load.judge(t, old, successor)
	v.judge(t, old, successor)
}

// deadlock makes the race certain: each node has one volume staged already, and passes it to its own replica.
func (m *manualScript) deadlock(t *scenario, name string, ofRight driver) (winner writelog.Writer) {
	t.await(m.tainted)
	m.returning.AwaitReady(t)
	left, right := m.newVolume(t, "left-"+name, staging, ext4), m.newVolume(t, "right-"+name, ofRight, ext4)
	m.create(t, left.writerPod(left.name, on(m.returning)))
	m.create(t, right.writerPod(right.name, on(m.survivor)))
	first, second := left.awaitWriter(t), right.awaitWriter(t)
	t.await(m.booted)

	pod := left.writerPod("both-"+name, right.written, preferring(m.returning, m.survivor))
	pod.Spec.Affinity.PodAntiAffinity = &core.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: []core.PodAffinityTerm{
		{TopologyKey: core.LabelHostname, LabelSelector: &meta.LabelSelector{MatchLabels: pod.Labels}},
	}}
	m.deploy(t, pod, 2, apps.RecreateDeploymentStrategyType)
	for _, holder := range []writelog.Writer{first, second} {
		replica := m.awaitPod(t, pod.Name, "on "+holder.Node, func(pod core.Pod) bool { return pod.Spec.NodeName == holder.Node })
		m.awaitEvent(t, replica.Name, "held by pod "+namespace+"/"+holder.Pod)
	}
	m.delete(t, first.Pod)
	m.delete(t, second.Pod)

	winner = left.awaitWriter(t, first)
	right.awaitWriting(t, winner)
	left.judge(t, first, winner)
	right.judge(t, second, winner)
	return winner
}

// onlyLookDeadlocked runs two writers as init containers, so their pods stay Pending, as in a long restore.
func (m *manualScript) onlyLookDeadlocked(t *scenario) {
	t.await(m.booted)
	m.returning.AwaitReady(t)
	left, right := m.newVolume(t, "restore-left", staging, ext4), m.newVolume(t, "restore-right", staging, ext4)
	restoring := func(pod *core.Pod) {
		pod.Spec.InitContainers = pod.Spec.Containers[:1]
		pod.Spec.Containers = []core.Container{{Name: "later", Image: cluster.BaseImage}}
	}
	m.deployOne(t, left.writerPod(left.name, right.written, restoring, on(m.returning)))
	m.deployOne(t, right.writerPod(right.name, left.written, restoring, on(m.survivor)))
	first, second := left.awaitWriter(t), right.awaitWriter(t)
	time.Sleep(15 * time.Second) // Three times as long as the controller lets a deadlock last.

	m.wantNoEvent(t, "restore-", "FenceDeadlock")
	left.awaitWriting(t, first)
	right.awaitWriting(t, second)
	left.judge(t, first)
	right.judge(t, second)
}
