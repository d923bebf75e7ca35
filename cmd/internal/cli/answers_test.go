package cli

import (
	"context"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

const (
	allClear      = "Nothing was found in its way"
	electionLease = "csi-fence-controller"
)

// controller renews the leader's Lease until the scene ends. stop leaves it stale.
func (s *stage) controller() (stop func()) {
	leases := s.kube.CoordinationV1().Leases(leasetest.Namespace)
	held, err := leases.Create(s.t.Context(), &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: electionLease},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: new("leader"), RenewTime: new(metav1.NewMicroTime(stageTime))},
	}, metav1.CreateOptions{})
	succeed(s.t, err)
	ctx, cancel := context.WithCancel(s.t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		for err := error(nil); err == nil; time.Sleep(50 * time.Millisecond) {
			held.Spec.RenewTime.Time = held.Spec.RenewTime.Add(time.Millisecond)
			if ctx.Err() != nil {
				held.Spec.RenewTime.Time, err = ago(time.Hour), ctx.Err()
			}
			next, failure := leases.Update(context.WithoutCancel(ctx), held, metav1.UpdateOptions{})
			if held = next; failure != nil {
				s.t.Errorf("renew the controller's Lease: %v", failure)
				return
			}
		}
	})
	stop = func() { cancel(); running.Wait() }
	s.t.Cleanup(stop)
	return stop
}

func (s *stage) setStatus(pod, status string) {
	ref := refOf(pod)
	_, err := s.kube.CoreV1().Pods(ref.Namespace).Patch(s.t.Context(), ref.Name, types.MergePatchType, []byte(`{"status":`+status+`}`), metav1.PatchOptions{}, "status")
	succeed(s.t, err)
}

func (s *stage) createRunning(name, node string, claims ...string) {
	s.createPod(name, node, claims...)
	s.setStatus(name, `{"phase":"Running"}`)
}

func explainGivesNoFalseAllClear(s *stage) {
	s.wrapped("n1", "n2", "n3")
	for _, claim := range []string{"db/quiet", "db/taken", "db/asked", "db/reinstalled", "db/left", "db/slow"} {
		s.claim(claim)
	}
	wantProblem := func(pod string, phrases ...string) {
		s.t.Helper()
		s.expectNone("explain -n db "+pod, 0, phrases, allClear)
	}

	s.createRunning("db/quiet", "n3", "quiet")
	s.hold("db/quiet", "db/quiet", "n3")
	s.expect("explain quiet -n db", 0, allClear)
	s.silence("n3")
	wantProblem("quiet", "on this pod's node is silent", "The pod keeps running")
	s.hold("db/quiet", "db/quiet", "n3", func(v *lease.Volume) { v.Hold.Policy.Failover = lease.FailoverAuto })
	wantProblem("quiet", "probably sealed")

	s.createRunning("db/taken", "n1", "taken")
	s.hold("db/taken", "db/successor", "n2")
	wantProblem("taken", "was taken from this pod")
	s.createRunning("db/asked", "n1", "asked")
	s.hold("db/asked", "db/asked", "n1", func(v *lease.Volume) { *v = v.AskedToSeal(lease.Grounds{Evidence: lease.EvidenceOperator}) })
	wantProblem("asked", "was asked to seal")

	s.createRunning("db/reinstalled", "n2", "reinstalled")
	s.hold("db/reinstalled", "db/reinstalled", "n2", func(v *lease.Volume) { v.Hold.Journal = "before" })
	s.waitOnN2("db/reinstalled", "db/reinstalled")
	wantProblem("reinstalled", "an earlier proxy of node n2", "--node-is-off")

	s.claim("db/right", func(_ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
		pv.Spec.CSI.VolumeHandle = subjectOf("db/left").ID
	})
	s.createPod("db/double", "n1", "left", "right")
	s.hold("db/left", "db/double", "n1")
	wantProblem("double", "volumes left and right are one CSI volume", "List it once")

	s.createPod("db/slow", "n1", "slow")
	wantProblem("slow", "not running, and the cause is unknown")
	s.setStatus("db/slow", `{"phase":"Running","conditions":[{"type":"Ready","status":"False"}]}`)
	wantProblem("slow", "is not Ready")
	s.setStatus("db/slow", `{"containerStatuses":[{"name":"main","state":{"terminated":{"exitCode":137}}}]}`)
	wantProblem("slow", "exit code 137")
	s.setStatus("db/slow", `{"phase":"Failed","reason":"Evicted"}`)
	wantProblem("slow", "has failed", "Evicted")
}

func everyAnswerNamesTheHoldersPods(s *stage) {
	s.wrapped("n1", "n2")
	s.beat("n1")
	s.beat("n2")
	s.claim("db/data")
	s.createReader("db/viewer", "n2", "data")
	s.setStatus("db/viewer", `{"phase":"Running"}`)
	s.createPod("db/pg", "n1", "data")
	held := func(others *lease.Users) {
		s.hold("db/data", "db/viewer", "n2", func(v *lease.Volume) { v.Hold.Writer, v.Hold.Others = lease.Pod{}, others })
	}
	held(nil) // as an older proxy writes it
	s.expect("explain pg -n db", 0, "held by pod db/viewer (read-only) on node n2", "kubectl -n db delete pod viewer")

	held(&lease.Users{Readers: []lease.Pod{s.pod("db/viewer")}})
	for _, line := range []string{"status data -n db", "explain pg -n db", "release data -n db --reason r --dry-run --fencing-token " + stageToken.String()} {
		s.expect(line, 0, "viewer (read-only)")
	}
	s.expect("check --drained n2", exitNo, "held by pod db/viewer (read-only) on node n2")
	s.expect("explain pvc/data -n db", 0, "Pod db/pg is Pending", "Pod db/viewer is Running")
}

func explainSparesAHealthyWriter(s *stage) {
	s.wrapped("n1", "n2")
	s.node("n3")
	s.claim("db/data")
	s.createRunning("db/pg", "n1", "data")
	s.hold("db/data", "db/pg", "n1")
	s.createReader("db/viewer", "n2", "data")
	s.createPod("db/dump", "n1", "data")
	s.createPod("db/driverless", "n3", "data")
	for pod, advice := range map[string]string{"viewer": "pod affinity", "dump": "persistentVolumeClaim.readOnly", "driverless": "not registered on node n3"} {
		s.expectNone("explain -n db "+pod, 0, []string{advice}, "delete pod pg")
	}

	s.apply("pending")
	s.claim("db/rollout")
	s.hold("db/rollout", "db/pg-old-x", "n2", func(v *lease.Volume) {
		v.Hold.Policy.Scope, v.Hold.Writer, v.Hold.Others = lease.ScopeNode, lease.Pod{}, &lease.Users{Writers: []lease.Pod{v.Hold.Writer}}
	})
	s.expect("explain deploy/pg -n db", 0, "Pod db/pg-new-x is Pending", "held by pod db/pg-old-x on node n2", "can never finish")
	s.expect("explain deployments.apps/other -n db", exitNo, `no pod belongs to Deployment "other"`)
	s.expect("status deploy/pg -n db", exitNo, "status takes a claim")

	s.node("n4", "local.csi-fence.io")
	s.claim("db/disk", func(_ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
		pv.Spec.CSI.Driver, pv.Spec.CSI.VolumeAttributes = "local.csi-fence.io", map[string]string{"path": "disk 1/"}
	})
	s.createPod("db/no-disk", "n4", "disk")
	s.expect("explain no-disk -n db", 0, "findmnt --target '/mnt/disk 1'")
}

func nothingIsSafeOrAutoWithNoController(s *stage) {
	s.wrapped("n1")
	s.proxy("n1", func(n *lease.Node) { n.Watchdog, n.Promise = true, &lease.Promise{} })
	s.beat("n1")
	s.claim("db/data", annotatePV(fencing.FailoverAnnotation, "auto"))
	s.expect("check", 0, "warning: no controller is running", "Safe.")
	s.hold("db/data", "db/pg-0", "n1", func(v *lease.Volume) { v.Hold.Policy.Failover = lease.FailoverAuto })
	s.expect("check", exitNo, "problem: no controller is running")

	stop := s.controller()
	s.expectNone("check", 0, []string{"Safe."}, "controller")
	s.expectNone("status -n db", 0, []string{" auto "}, "controller")
	stop()
	s.expect("check", exitNo, "problem: no controller is running")
	s.expect("check --without-controller", 0, "warning: no controller is running", "Safe.")
	s.expect("status -n db", 0, " manual ", "not auto: no controller is running")
}

func checkSeesANodeThatKubernetesHasLost(s *stage) {
	s.controller()
	s.wrapped("n1", "n2")
	s.beat("n1")
	stop := s.beat("n2")
	s.taint("n1", corev1.Taint{Key: corev1.TaintNodeUnreachable, Effect: corev1.TaintEffectNoExecute})
	s.expect("check", exitNo, "node n1 has the taint node.kubernetes.io/unreachable")

	// Neither command watches for three hours what the controller has watched already.
	stop()
	s.claim("db/data")
	s.hold("db/data", "db/pg-0", "n2")
	s.proxy("n2", func(n *lease.Node) { n.Interval, n.SeenSilent = time.Hour, true })
	release := "release data -n db --fencing-token " + stageToken.String() + " --reason REASON --node-is-off"
	s.expect("check", exitNo, "whose proxy is silent", release)
	s.expect(release+" --dry-run", 0, "Node n2 does not answer")
}

func statusSaysWhatHasNoEffectYet(s *stage) {
	s.controller()
	s.wrapped("n1")
	s.claim("db/lost", func(_ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
		pv.Spec.ClaimRef.UID = "of an earlier claim"
	})
	s.expectNone("status lost -n db", 0, []string{"unknown", "lost: PV pv-lost"}, "protected")
	s.claim("db/tenant", func(claim *corev1.PersistentVolumeClaim, _ *corev1.PersistentVolume) {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, fencing.FailoverAnnotation, "auto")
	})
	s.expect("status tenant -n db", 0, "on a claim is ignored")

	s.claim("db/data")
	twice := s.hold("db/data", "db/a", "n1", func(v *lease.Volume) {
		v.Hold.Policy.Scope, v.Hold.Writer, v.Hold.Others = lease.ScopeNode, lease.Pod{}, &lease.Users{Writers: []lease.Pod{v.Hold.Writer, s.pod("db/b")}}
	})
	s.expect("status data -n db", 0, "a, b ", "pending: scope pod, failover manual, once the proxy on n1 is upgraded")
	s.proxy("n1", func(n *lease.Node) { n.AppliesEdits = true })
	s.expect("status data -n db", 0, "once only one pod writes")

	s.beat("n1", s.obey)
	s.expect("mode observe", 0)
	s.expect("status data -n db", 0, "an override")
	s.note("n1", lease.Note{Kind: lease.NoteTwoWriters, Volume: twice.Name(), Pod: s.pod("db/b")})
	s.expect("mode enforce", 0, "volume db/data has two writers: pod db/b on node n1", "No mode stops it")
}
