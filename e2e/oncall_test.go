//go:build e2e

package e2e

import (
	_ "embed"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	localRoot         = "/var/lib/volumes"
	operatorFinalizer = "database.test/backup"
)

var localDriver = driver{Name: "local.csi-fence.io"}

//go:embed testdata/mariadb.sh
var mariadbScript string

// An onCallScript has the incidents that somebody is woken for. Each must be prevented, or explained by one command.
type onCallScript struct {
	*script
	*site
	doomed, spared       *cluster.Node
	partitioned, removed *moment
}

func TestIncidents(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2)
	o := &onCallScript{script: &script{t: t}, site: s, doomed: s.Nodes[0], spared: s.Nodes[1]}
	s.installController(t, o.spared, "localDriver.enabled=true", "localDriver.root="+localRoot)
	s.install(t, s.injected(t, staging, "--proxy-arg="+quickHeartbeat))

	o.partitioned = o.at("n1 is cut off", func() { o.doomed.Partition(t) })
	o.removed = o.at("n1 is powered off and deleted", func() {
		o.doomed.PowerOff(t)
		s.kubectl(t, "delete", "node", o.doomed.Name)
	})
	o.run("two MariaDB replicas on a hostPath PV move to the local driver and take turns", o.sharedHostPath)
	o.run("a path that is no longer a mount point is refused and named", o.lostMountPoint)
	o.run("a pod on a node that its PV excludes takes no token", o.wrongNode)
	o.run("a second controller stands by", o.secondController)
	o.run("a second proxy on one state directory exits with the reason", o.secondProxy)
	o.run("a finalizer keeps a finished pod but not its token", o.finalizerOnFinishedPod)
	o.run("a finalizer keeps a pod that still runs on an unreachable node", o.finalizerOnRunningPod)
	o.run("a rolling update that cannot finish is foretold and has a remedy", o.rollingUpdate)
	o.play()
}

func pinnedTo(node *cluster.Node) pvOption {
	return func(pv *core.PersistentVolume) {
		pv.Spec.NodeAffinity = &core.VolumeNodeAffinity{Required: &core.NodeSelector{NodeSelectorTerms: []core.NodeSelectorTerm{named(node)}}}
	}
}

// newLocalVolume makes a directory on the spared node, and a PV that source fills in with its path.
func (o *onCallScript) newLocalVolume(t testing.TB, name string, source func(path string) core.PersistentVolumeSource) *volume {
	must(t, os.MkdirAll(o.spared.VarLib("volumes", name), 0o755))
	v := &volume{site: o.site, name: name, format: directory}
	pv := &core.PersistentVolume{ObjectMeta: meta.ObjectMeta{Name: name}, Spec: core.PersistentVolumeSpec{
		AccessModes:            []core.PersistentVolumeAccessMode{core.ReadWriteOnce},
		Capacity:               core.ResourceList{core.ResourceStorage: resource.MustParse("1Gi")},
		PersistentVolumeSource: source(localRoot + "/" + name),
	}}
	pinnedTo(o.spared)(pv)
	v.bind(t, pv)
	return v
}

// sql runs statements on the app's one running MariaDB that is not this pod, and returns that pod's name and their output.
func (o *onCallScript) sql(t testing.TB, app, not, statements string) (pod, output string) {
	t.Helper()
	var result cluster.Result
	found := o.awaitPod(t, app, "to answer "+statements, func(pod core.Pod) bool {
		if pod.Status.PodIP == "" || pod.Name == not {
			return false
		}
		result = o.Try(t, statements, "mariadb", "--no-defaults", "--host", pod.Status.PodIP, "--connect-timeout=2", "--skip-column-names", "app")
		return result.Code == 0
	})
	return found.Name, strings.TrimSpace(result.Stdout)
}

func (o *onCallScript) sharedHostPath(t *scenario) {
	v := o.newLocalVolume(t, "mariadb", func(path string) core.PersistentVolumeSource {
		return core.PersistentVolumeSource{HostPath: &core.HostPathVolumeSource{Path: path}}
	})
	o.deploy(t, v.writerPod(v.name, running(mariadbScript)), 2, apps.RecreateDeploymentStrategyType)
	o.sql(t, v.name, "", "create table notes (note text); insert into notes values ('unfenced')")
	o.awaitPod(t, v.name, "to crash, as the control", func(pod core.Pod) bool { return restarts(pod) > 0 })
	t.await(o.removed) // the rest needs no more of n1, and holds up nobody

	o.awaitFinding(t, []string{"audit"}, "replicas", v.name, "shared")
	o.follow(t, o.awaitFinding(t, []string{"audit"}, "not-csi", v.name).Next...)
	first, _ := o.sql(t, v.name, "", "insert into notes values ('fenced')")
	waiter := o.awaitWaiter(t, v.name, first)
	o.awaitFinding(t, []string{"explain", waiter.Name}, "held", first)

	o.delete(t, first)
	successor, notes := o.sql(t, v.name, first, "select note from notes order by note")
	if notes != "fenced\nunfenced" {
		t.Errorf("the successor has the notes %q", notes)
	}
	o.wantNoRestart(t, successor)
}

func (o *onCallScript) lostMountPoint(t *scenario) {
	var path string
	v := o.newLocalVolume(t, "unmounted", func(p string) core.PersistentVolumeSource {
		path = p
		return core.PersistentVolumeSource{CSI: &core.CSIPersistentVolumeSource{
			Driver: localDriver.Name, VolumeHandle: "unmounted", VolumeAttributes: map[string]string{"path": path, "requireMountpoint": "true"},
		}}
	})
	o.create(t, v.writerPod(v.name))
	o.awaitFinding(t, []string{"explain", v.name}, "path", path, "not a mount point")
	o.delete(t, v.name)
	o.awaitGone(t, v.name)
	v.awaitFree(t)
	if files, err := os.ReadDir(o.spared.VarLib("volumes", v.name)); err != nil || len(files) > 0 {
		t.Errorf("the node's own disk has %v (%v)", files, err)
	}
}

func (o *onCallScript) wrongNode(t *scenario) {
	v := o.newVolume(t, "elsewhere", staging, ext4, pinnedTo(o.spared))
	o.create(t, v.writerPod(v.name, on(o.doomed)))
	o.awaitEvent(t, v.name, "NodeAffinity")
	o.awaitFinding(t, []string{"explain", v.name}, "node-affinity", o.doomed.Name, o.spared.Name)
	if record := v.record(t); record.Token != 0 || len(v.disk.Turns()) > 0 {
		t.Errorf("the record is %+v, and the disk was written by %v", record, v.disk.Turns())
	}
}

func (o *onCallScript) secondController(t *scenario) {
	leader := func() string {
		election, err := o.CoordinationV1().Leases(fenceNamespace).Get(t.Context(), controllerName, meta.GetOptions{})
		must(t, err)
		return *election.Spec.HolderIdentity
	}
	before := leader()
	o.kubectl(t, "scale", "-n", fenceNamespace, "deployment/"+controllerName, "--replicas=2")
	o.awaitController(t)
	t.await(o.removed)
	logs := o.kubectl(t, "logs", "-n", fenceNamespace, "--tail=-1", "-l", "app.kubernetes.io/component=controller")
	if strings.Count(logs, "standing by") != 2 || strings.Count(logs, "leading") != 1 || leader() != before {
		t.Errorf("the leader was %s and is %s:\n%s", before, leader(), logs)
	}
}

func (o *onCallScript) secondProxy(t *scenario) {
	pods := o.driverPods(t, staging)
	twin := pods[slices.IndexFunc(pods, func(pod core.Pod) bool { return pod.Spec.NodeName == o.spared.Name })]
	twin.ObjectMeta = meta.ObjectMeta{Name: "twin", Labels: map[string]string{"app": "twin"}}
	twin.Spec.Containers = slices.DeleteFunc(twin.Spec.Containers, func(c core.Container) bool { return c.Name != "csi-fence" })
	once(&twin)
	_, err := o.CoreV1().Pods(driverNamespace).Create(t.Context(), &twin, meta.CreateOptions{})
	must(t, err)
	ended := o.awaitPod(t, "twin", "to exit", inPhase(core.PodFailed)).Status.ContainerStatuses[0].State.Terminated
	if !containsAll(ended.Message, []string{"another", "/state"}) {
		t.Errorf("it exited with %q", ended.Message)
	}

	v := o.newVolume(t, "after-twin", staging, directory)
	o.create(t, v.writerPod(v.name, on(o.spared)))
	v.awaitHolder(t, v.awaitWriter(t)) // the first proxy still has its socket
}

func (o *onCallScript) finalizerOnFinishedPod(t *scenario) {
	v := o.newVolume(t, "finished", staging, ext4)
	o.deployStateful(t, v.writerPod(v.name, preferring(o.doomed, o.spared), finalizer(operatorFinalizer)))
	old := v.awaitWriter(t)
	o.delete(t, old.Pod)
	o.awaitPod(t, v.name, "to finish", inPhase(core.PodSucceeded))
	v.awaitFree(t)
	t.await(o.removed)

	o.follow(t, o.awaitFinding(t, []string{"explain", old.Pod}, "finalizer", operatorFinalizer, "cannot get two writers if you remove the finalizer: its token is free").Next...)
	v.judge(t, old, v.awaitWriter(t, old))
}

func (o *onCallScript) finalizerOnRunningPod(t *scenario) {
	v := o.newVolume(t, "unreachable", staging, xfs)
	o.deployStateful(t, v.writerPod(v.name, preferring(o.doomed, o.spared), finalizer(operatorFinalizer), grace(1)))
	old := v.awaitWriter(t)
	t.await(o.partitioned)
	o.delete(t, old.Pod)
	o.doomed.AwaitUnreachable(t)
	explain := []string{"explain", old.Pod}
	o.follow(t, o.awaitFinding(t, explain, "finalizer", operatorFinalizer, "this pod still holds it").Next...)
	o.forceDelete(t, old.Pod)
	o.awaitWaiter(t, v.name, old.Pod)
	v.awaitWriting(t, old)
	t.await(o.removed)

	v.awaitHolder(t, old) // a deleted Node is no evidence
	steps := o.awaitFinding(t, explain, "holder-unreachable", o.doomed.Name, "no longer exists").Next
	release := steps[slices.IndexFunc(steps, func(step admin.Step) bool { return strings.Contains(step.Command, "--node-is-off") })]
	o.shell(t, "", release.Command+" --yes")
	v.judge(t, old, v.awaitWriter(t, old))
	v.wantEvidence(t, lease.EvidenceOperator)
}

func (o *onCallScript) rollingUpdate(t *scenario) {
	v := o.newVolume(t, "rolling", staging, ext4)
	o.deploy(t, v.writerPod(v.name, on(o.spared)), 1, apps.RollingUpdateDeploymentStrategyType)
	old := v.awaitWriter(t)
	// It can write before kubelet has reported it, and would pass for the waiter meanwhile.
	o.awaitPod(t, v.name, "to run", inPhase(core.PodRunning))
	o.awaitFinding(t, []string{"audit"}, "rolling-update", v.name)

	o.kubectl(t, "rollout", "restart", fmt.Sprint("deployment/", v.name))
	waiter := o.awaitWaiter(t, v.name, old.Pod)
	o.awaitEvent(t, waiter.Name, "set strategy.type to Recreate")
	o.follow(t, o.awaitFinding(t, []string{"explain", waiter.Name}, "rolling-update", v.name).Next...)
	v.judge(t, old, v.awaitWriter(t, old))
}
