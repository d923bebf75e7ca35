//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	core "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/testdriver"
	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
	"github.com/csi-fence/csi-fence/lease"
)

func TestGateWithNoController(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2)
	s.createFenceNamespace(t)
	s.install(t, s.manifest(t, unfenced), s.injected(t, staging), s.injected(t, minimal))
	g := newGateScript(t, s)
	g.run("unfenced, two nodes write at once", g.raceUnfenced)
	g.run("unfenced, ReadWriteOncePod lets a second writer in", g.forceDeleteUnfenced)
	g.run("a driver that lies about unmounting keeps the token where it is", func(t *scenario) { g.handOverDespite(t, testdriver.Lie) })
	g.run("a driver that lies about mounting starts no pod", g.mountLies)
	g.run("an unmount that hangs keeps the successor waiting", func(t *scenario) { g.handOverDespite(t, testdriver.Hang) })
	g.play()
}

func TestGateOnEtcd(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2)
	s.useEtcd(t)
	s.createFenceNamespace(t)
	s.install(t, s.injected(t, staging), s.injected(t, minimal))
	g := newGateScript(t, s)
	g.run("a deleted PostgreSQL pod hands over every row", g.postgresHandsOver)
	g.play()
}

type gateScript struct {
	*script
	*site
	partitioned, healed, poweredOff, booted *moment
}

// newGateScript has the scenarios that every store must pass.
func newGateScript(t *testing.T, s *site) *gateScript {
	g, n1 := &gateScript{script: &script{t: t}, site: s}, s.Nodes[0]
	g.partitioned = g.at("n1 is cut off", func() { n1.Partition(t) })
	g.healed = g.at("n1 is reachable again", func() { n1.Heal(t) })
	g.poweredOff = g.at("n1 loses power", func() { n1.PowerOff(t) })
	g.booted = g.at("n1 boots", func() { n1.Boot(t) })

	for _, c := range []struct {
		driver driver
		format format
	}{{staging, ext4}, {minimal, xfs}, {staging, raw}, {minimal, raw}} {
		g.run(fmt.Sprintf("of three pods on two nodes one gets %s from the %s driver", c.format, c.driver.Name), func(t *scenario) {
			g.race(t, c.driver, c.format)
		})
	}
	g.run("a read-only pod runs beside the writer", g.backupBesideWriter)
	g.run("under scope node the pods of one node overlap", g.nodeScope)
	g.run("the replacement of a force-deleted ReadWriteOncePod pod waits for its node", g.forceDeleteFenced)
	g.run("a successor starts after a reboot with no unpublish", func(t *scenario) { g.reboot(t, staging, ext4) })
	g.run("a successor gets a raw volume after a reboot", func(t *scenario) { g.reboot(t, minimal, raw) })
	g.run("a pod that stays through a reboot writes again", g.stayThroughReboot)
	return g
}

func (g *gateScript) race(t *scenario, d driver, f format) {
	v := g.newVolume(t, fmt.Sprintf("race-%s-%s", d.Name, f), d, f)
	pods := map[string]int{v.name + "-a": 0, v.name + "-b": 0, v.name + "-c": 1}
	for name, node := range pods {
		g.create(t, v.writerPod(name, on(g.Nodes[node])))
	}
	var writers []writelog.Writer
	var token lease.Token
	for len(pods) > 0 {
		winner := v.awaitWriter(t, writers...)
		if len(writers) == 0 {
			for name := range pods {
				if name != winner.Pod {
					g.awaitEvent(t, name, "is held by", "node "+winner.Node)
				}
			}
		}
		record := v.awaitHolder(t, winner)
		if record.Token <= token {
			t.Errorf("token %d follows %d", record.Token, token)
		}
		writers, token = append(writers, winner), record.Token
		delete(pods, winner.Pod)
		g.delete(t, winner.Pod)
	}
	v.awaitFree(t)
	v.judge(t, writers...)
}

// Controls use directories: two mounts of one ext4 corrupt it, in the kernel that everything here shares.
func (g *gateScript) raceUnfenced(t *scenario) {
	v := g.newVolume(t, "race-unfenced", unfenced, directory)
	for _, node := range g.Nodes {
		g.create(t, v.writerPod(v.name+"-"+node.Name, on(node)))
		defer g.delete(t, v.name+"-"+node.Name)
	}
	v.wantTwoWriters(t, v.awaitWriter(t))
}

func readOnlyClaim(pod *core.Pod) {
	for _, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			v.PersistentVolumeClaim.ReadOnly = true
		}
	}
}

func once(pod *core.Pod) { pod.Spec.RestartPolicy = core.RestartPolicyNever }

func (g *gateScript) backupBesideWriter(t *scenario) {
	v := g.newVolume(t, "backed-up", staging, ext4)
	g.create(t, v.writerPod(v.name, on(g.Nodes[1])))
	writer := v.awaitWriter(t)
	g.create(t, v.writerPod("backup", on(g.Nodes[1]), readOnlyClaim, once, running("grep -q backed-up /data/writes && ! touch /data/backup")))
	g.awaitPod(t, "backup", "to read the volume and fail to write it", inPhase(core.PodSucceeded))
	v.awaitHolder(t, writer)
	v.wantUndisturbed(t, writer)
	g.delete(t, writer.Pod)
}

func (g *gateScript) nodeScope(t *scenario) {
	v := g.newVolume(t, "node-scope", staging, ext4, policy("scope", "node"))
	g.create(t, v.writerPod("main", on(g.Nodes[1])))
	main := v.awaitWriter(t)
	g.create(t, v.writerPod("helper", on(g.Nodes[1])))
	g.create(t, v.writerPod("outsider", on(g.Nodes[0])))
	helper := v.awaitWriter(t, main)
	v.awaitWriting(t, main)
	g.awaitEvent(t, "outsider", "pod default/main", "pod default/helper", "on node n2")

	g.delete(t, main.Pod)
	g.awaitGone(t, main.Pod)
	v.awaitWriting(t, helper)
	g.delete(t, helper.Pod)
	g.delete(t, v.awaitWriter(t, main, helper).Pod)
	if turns := v.disk.Turns(); len(turns) != 2 || turns[0].Node != "n2" {
		t.Errorf("the disk was written by %v, want n2 and then n1", turns)
	}
}

// replaceBehindPartition force-deletes a ReadWriteOncePod writer whose node is cut off, and schedules another.
func (g *gateScript) replaceBehindPartition(t *scenario, d driver, f format) (*volume, writelog.Writer) {
	v := g.newVolume(t, "rwop-"+d.Name, d, f, accessMode(core.ReadWriteOncePod))
	g.create(t, v.writerPod(v.name+"-old", on(g.Nodes[0])))
	old := v.awaitWriter(t)
	t.await(g.partitioned)
	g.forceDelete(t, old.Pod)
	g.create(t, v.writerPod(v.name+"-new", preferring(g.Nodes[1], g.Nodes[1])))
	return v, old
}

func (g *gateScript) forceDeleteFenced(t *scenario) {
	v, old := g.replaceBehindPartition(t, staging, xfs)
	g.awaitWaiter(t, v.name+"-new", old.Pod)
	v.awaitWriting(t, old)
	t.await(g.healed)
	v.judge(t, old, v.awaitWriter(t, old))
	v.wantEvidence(t, lease.EvidenceUnmounted)
}

func (g *gateScript) forceDeleteUnfenced(t *scenario) {
	v, old := g.replaceBehindPartition(t, unfenced, directory)
	v.wantTwoWriters(t, old)
}

func (g *gateScript) reboot(t *scenario, d driver, f format) {
	v := g.newVolume(t, "reboot-"+string(f), d, f)
	g.create(t, v.writerPod(v.name+"-old", on(g.Nodes[0])))
	old := v.awaitWriter(t)
	t.await(g.poweredOff)
	g.forceDelete(t, old.Pod)
	g.create(t, v.writerPod(v.name+"-new", on(g.Nodes[1])))
	g.awaitWaiter(t, v.name+"-new", old.Pod)
	t.await(g.booted)
	v.judge(t, old, v.awaitWriter(t, old))
	v.wantEvidence(t, lease.EvidenceUnmounted)
}

func (g *gateScript) stayThroughReboot(t *scenario) {
	v := g.newVolume(t, "stays", staging, ext4)
	g.create(t, v.writerPod(v.name, on(g.Nodes[0])))
	writer := v.awaitWriter(t)
	t.await(g.booted)
	v.awaitWriting(t, writer)
	v.awaitHolder(t, writer)
	v.judge(t, writer)
}

// handOverDespite deletes a writer while the driver gets its unmount wrong for a while.
func (g *gateScript) handOverDespite(t *scenario, fault testdriver.Fault) {
	v := g.newVolume(t, "unmount-"+string(fault), minimal, ext4)
	g.create(t, v.writerPod(v.name+"-old", on(g.Nodes[0])))
	old := v.awaitWriter(t)
	must(t, g.faults.Set(v.name, testdriver.Unpublish, fault))
	g.delete(t, old.Pod)
	g.create(t, v.writerPod(v.name+"-new", on(g.Nodes[1])))
	g.awaitWaiter(t, v.name+"-new", old.Pod)
	g.awaitAnswer(t, []string{"status", v.name}, 0, "releasing")
	v.awaitHolder(t, old)

	must(t, g.faults.Set(v.name, testdriver.Unpublish, testdriver.None))
	successor := v.awaitWriter(t, old)
	v.judge(t, old, successor)
	g.delete(t, successor.Pod)
}

func (g *gateScript) mountLies(t *scenario) {
	v := g.newVolume(t, "mount-lie", minimal, ext4)
	must(t, g.faults.Set(v.name, testdriver.Publish, testdriver.Lie))
	g.create(t, v.writerPod(v.name, on(g.Nodes[1])))
	g.awaitEvent(t, v.name, "FailedMount", "mounted")
	g.awaitPod(t, v.name, "to stay Pending", inPhase(core.PodPending))

	must(t, g.faults.Set(v.name, testdriver.Publish, testdriver.None))
	v.judge(t, v.awaitWriter(t))
	g.delete(t, v.name)
}

func (g *gateScript) postgresHandsOver(t *scenario) {
	v := g.newVolume(t, "pg", staging, ext4)
	g.deployOne(t, v.postgresPod(grace(300), on(g.Nodes[1])))
	load := v.startLoad(t)
	old := load.awaitRows(t, 10)
	g.delete(t, old.Pod)
	g.awaitWaiter(t, v.name, old.Pod)
	load.awaitRows(t, 20)
	load.hangUp(old)
	load.judge(t, old, load.awaitRows(t, 10, old))
}
