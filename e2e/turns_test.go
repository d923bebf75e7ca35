//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	apps "k8s.io/api/apps/v1"
	batch "k8s.io/api/batch/v1"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
	"github.com/csi-fence/csi-fence/lease"
)

func TestTurnsAndEdits(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2)
	s.installController(t, s.Nodes[1])
	s.install(t, s.injected(t, staging, promising(lease.Promise{SelfFenceAfter: 15 * time.Second, WatchdogTimeout: 10 * time.Second}, 0)...))
	play := &script{t: t}
	play.run("a database gets its volume back before a reader that waits elsewhere", s.readerWaits)
	play.run("writers are served in about their order, across nodes", s.queueOfWriters)
	play.run("parallel pods of a Job on three claims all finish, and none is deleted", s.parallelJob)
	play.run("scope and failover change under a running writer", s.editPolicy)
	play.play()
}

func (s *site) readerWaits(t *scenario) {
	v := s.newVolume(t, "viewed", staging, ext4)
	s.deployOne(t, v.writerPod(v.name, on(s.Nodes[0])))
	first := v.awaitWriter(t)
	s.create(t, v.writerPod("viewer", on(s.Nodes[1]), readOnlyClaim, grace(1), running("sleep infinity")))
	s.awaitWaiter(t, "viewer", first.Pod)
	s.kubectl(t, "rollout", "restart", "deployment", v.name)
	second := v.awaitWriter(t, first)

	// With no writer left the reader gets it, and is then named to the next one.
	s.kubectl(t, "scale", "deployment", v.name, "--replicas=0")
	s.awaitPod(t, "viewer", "to run", inPhase(core.PodRunning))
	s.kubectl(t, "scale", "deployment", v.name, "--replicas=1")
	waiter := s.awaitWaiter(t, v.name, "viewer (read-only)")
	s.awaitAnswer(t, []string{"status", v.name}, 0, "viewer (read-only)")
	s.follow(t, s.awaitFinding(t, []string{"explain", waiter.Name}, "held", "viewer").Next...)
	third := v.awaitWriter(t, first, second)
	if err := v.verdict(t); err != nil {
		t.Errorf("with %s as the last writer: %v", third, err)
	}
}

// Each writer is replaced on its own node at once, so kubelet never unstages the volume.
func (s *site) queueOfWriters(t *scenario) {
	const each = 2
	v := s.newVolume(t, "queue", staging, ext4)
	for _, node := range s.Nodes {
		s.deploy(t, v.writerPod("queue-"+node.Name, on(node), grace(1)), each, apps.RecreateDeploymentStrategyType)
	}
	var writers []writelog.Writer
	var nodes []string
	for range 3 * each {
		writer := v.awaitWriter(t, writers...)
		writers, nodes = append(writers, writer), append(nodes, writer.Node)
		time.Sleep(5 * time.Second) // for the controller to see the queue, and so that the replacement is clearly the youngest
		s.delete(t, writer.Pod)
	}
	v.judge(t, append(writers, v.awaitWriter(t, writers...))...)
	if t.Log("the volume was on", nodes); len(slices.Compact(nodes)) < 3 {
		t.Error("it did not go to the other node and come back")
	}
	s.wantNoEvent(t, "queue-", "FenceMoved")
}

func (s *site) parallelJob(t *scenario) {
	const pods = 4
	var volumes []*volume
	for _, name := range []string{"job-c", "job-a", "job-b"} {
		volumes = append(volumes, s.newVolume(t, name, staging, ext4))
	}
	pod := volumes[0].writerPod("job", volumes[1].written, volumes[2].written, once, preferring(s.Nodes[0], s.Nodes[1]))
	pod.Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution = nil
	pod.Spec.TopologySpreadConstraints = []core.TopologySpreadConstraint{
		{MaxSkew: 1, TopologyKey: core.LabelHostname, WhenUnsatisfiable: core.DoNotSchedule, LabelSelector: &meta.LabelSelector{MatchLabels: pod.Labels}},
	}
	for i := range pod.Spec.Containers {
		pod.Spec.Containers[i].Command = []string{"/usr/bin/sleep", "1"}
		pod.Spec.Containers[i].VolumeMounts = append(pod.Spec.Containers[i].VolumeMounts, core.VolumeMount{Name: "usr", MountPath: "/usr", ReadOnly: true})
	}
	pod.Spec.Volumes = append(pod.Spec.Volumes, hostPath("usr", "/usr"))
	jobs := s.BatchV1().Jobs(namespace)
	_, err := jobs.Create(t.Context(), &batch.Job{ObjectMeta: meta.ObjectMeta{Name: pod.Name}, Spec: batch.JobSpec{
		Parallelism: new(int32(pods)), Completions: new(int32(pods)), BackoffLimit: new(int32(0)), Template: podTemplate(pod),
	}}, meta.CreateOptions{})
	must(t, err)
	for done := range int32(pods) {
		eventually(t, fmt.Sprint(done+1, " pods of the Job to finish"), func() error {
			job, err := jobs.Get(t.Context(), pod.Name, meta.GetOptions{})
			if err == nil && job.Status.Succeeded <= done {
				err = fmt.Errorf("%+v", job.Status)
			}
			return err
		})
	}
	s.wantNoEvent(t, "job-", "FenceDeadlock")
}

func (s *site) editPolicy(t *scenario) {
	v := s.newVolume(t, "edited", staging, ext4)
	awaitPolicy := func(scope lease.Scope, failover lease.Failover) {
		v.awaitRecord(t, fmt.Sprint("to be ", scope, " and ", failover), func(r lease.Volume) bool {
			return r.Hold != nil && r.Hold.Policy == lease.Policy{Scope: scope, Failover: failover}
		})
	}
	s.create(t, v.writerPod(v.name, on(s.Nodes[0])))
	writer := v.awaitWriter(t)
	s.create(t, v.writerPod("helper", on(s.Nodes[0]), grace(1), running("sleep infinity")))
	s.awaitWaiter(t, "helper", writer.Pod)
	s.follow(t, s.awaitFinding(t, []string{"audit"}, "shared-claim", "default/edited").Next...)
	s.awaitPod(t, "helper", "to run", inPhase(core.PodRunning))

	s.kubectl(t, "annotate", "pvc", v.name, "csi-fence.io/scope-")
	s.kubectl(t, "annotate", "pv", v.name, "csi-fence.io/failover=auto")
	awaitPolicy(lease.ScopeNode, lease.FailoverAuto)
	v.awaitPromise(t)
	s.awaitAnswer(t, []string{"status", v.name}, 0, "edited, helper", "once only one pod writes")
	s.delete(t, "helper")
	awaitPolicy(lease.ScopePod, lease.FailoverAuto)
	s.kubectl(t, "annotate", "pv", v.name, "csi-fence.io/failover-")
	awaitPolicy(lease.ScopePod, lease.FailoverManual)
	v.wantUndisturbed(t, writer)
}

func (s *site) wantNoEvent(t testing.TB, objectPrefix, reason string) {
	t.Helper()
	events, err := s.CoreV1().Events(namespace).List(t.Context(), meta.ListOptions{FieldSelector: "reason=" + reason})
	must(t, err)
	for _, event := range events.Items {
		if strings.HasPrefix(event.InvolvedObject.Name, objectPrefix) {
			t.Errorf("%s has the Event %s: %s", event.InvolvedObject.Name, reason, event.Message)
		}
	}
}
