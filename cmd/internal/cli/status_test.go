package cli

import (
	"context"
	"net"
	"os"
	"regexp"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

func statusGivesEachClaimAVerdict(s *stage) {
	s.controller()
	s.wrapped("n1", "n2", "n3")
	s.silence("n3")
	s.node("n4", "nfs.csi.test")
	s.proxy("n1", func(n *lease.Node) { n.Watchdog, n.Promise = true, &lease.Promise{} })
	s.proxy("n2", func(n *lease.Node) { n.NoPromise = lease.ObstacleNoWatchdog })
	auto := func(v *lease.Volume) { v.Hold.Policy.Failover = lease.FailoverAuto }

	s.claim("db/data-pg", annotatePV(fencing.FailoverAnnotation, "auto"))
	s.hold("db/data-pg", "db/pg-0", "n1", auto)
	s.waitOnN2("db/data-pg", "db/pg-1")
	s.claim("db/no-watchdog", annotatePV(fencing.FailoverAnnotation, "auto"))
	s.hold("db/no-watchdog", "db/mysql-0", "n2", auto)
	s.claim("db/edited", annotatePV(fencing.ScopeAnnotation, "off"))
	s.hold("db/edited", "db/redis-0", "n1")
	s.claim("db/hung")
	hung := s.hold("db/hung", "db/kafka-0", "n2")
	s.note("n2", lease.Note{Kind: lease.NoteReleasing, Volume: hung.Name(), Since: ago(time.Minute), Detail: "the driver has not answered"})
	s.claim("db/stranded")
	s.hold("db/stranded", "db/mongo-0", "n3")
	s.claim("db/free")
	s.hold("db/free", "db/old", "n3", func(v *lease.Volume) {
		*v = v.Released(lease.Grounds{Evidence: lease.EvidenceDeclaredDead}, ago(time.Hour))
	})
	s.claim("db/tampered")
	s.damage(s.hold("db/tampered", "db/etcd-0", "n1").Name())
	s.hold("db/deleted-claim", "db/leftover", "n1")

	s.claim("web/twice")
	twice := s.hold("web/twice", "web/a", "n1")
	s.note("n2", lease.Note{Kind: lease.NoteTwoWriters, Volume: twice.Name(), Pod: s.pod("web/b\x1b[2J"), Since: ago(time.Minute)})
	s.claim("web/typo", annotatePV(fencing.ScopeAnnotation, "pods"))
	s.claim("web/uploads", func(claim *corev1.PersistentVolumeClaim, _ *corev1.PersistentVolume) {
		claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany}
	})
	s.claim("web/on-nfs", func(_ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
		pv.Spec.CSI.Driver = "nfs.csi.test"
	})
	s.claim("web/on-host", onHostPath)
	s.claim("web/pending", func(claim *corev1.PersistentVolumeClaim, _ *corev1.PersistentVolume) { claim.Spec.VolumeName = "" })
	s.play("status")

	s.proxy("n2", func(n *lease.Node) { n.Mode = lease.ModeObserve })
	s.expect("status data-pg -n db", 0, "observing", "in observe mode on node n2")
	s.proxy("n2", func(n *lease.Node) { n.Stopped = true })
	s.node("n5", stageDriver)
	s.expect("status data-pg -n db", 0, "unprotected", "not wrapped on nodes n2, n5")
}

func onHostPath(_ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
	pv.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/srv/data"}}
}

func statusTakesNoObstacleForAnEdit(s *stage) {
	s.wrapped("n1")
	s.claim("db/fuse", annotatePV(fencing.FailoverAnnotation, "auto"))
	s.hold("db/fuse", "db/fuse-0", "n1", func(v *lease.Volume) { v.Hold.Policy.WhyManual = lease.ObstacleUnsealable })
	s.expectNone("status -n db", 0, []string{"not auto: it cannot be sealed"}, "pending")
}

func statusNeedsNoKubernetes(s *stage) {
	s.wrapped("n1", "n2")
	s.hold("db/data", "db/pg-0", "n1", func(v *lease.Volume) { v.PV, v.Claim, v.Hold.Writer.Ref = "", lease.Ref{}, lease.Ref{} })
	s.t.Setenv("KUBECONFIG", os.DevNull)
	s.play("status-without-kubernetes")
	s.expect("verify vol-data --fencing-token "+stageToken.String(), 0, "is current")

	// With a cluster that cannot be read, there may be nodes that have no record.
	s.expect("status -A --as stranger --kubeconfig "+s.kubeconfig, 0, "warning: only volumes with a record", "unknown", "uid-pg-0")
}

func statusWarnsOfAnEmptyStore(s *stage) {
	s.wrapped("n1")
	s.claim("db/data")
	s.expect("status -n db --lease-namespace web", 0, "warning: no proxy has a record in this store")
}

func statusFollowsAHandover(s *stage) {
	s.wrapped("n1", "n2")
	s.claim("db/data")
	s.hold("db/data", "db/pg-0", "n1")
	ctx, interrupt := context.WithCancel(s.t.Context())
	var out screen
	exited := make(chan int)
	go func() { exited <- s.runOn(ctx, &out, nil, "status -n db --watch") }()
	shows := func(row string) {
		leasetest.Eventually(s.t, "the watch shows "+row, func() bool { return regexp.MustCompile(row).MatchString(out.String()) })
	}
	shows(`data +protected +pg-0 +n1`)
	s.hold("db/data", "db/pg-1", "n2")
	shows(`data +protected +pg-1 +n2`)
	s.claim("db/later")
	shows(`later +protected`)
	succeed(s.t, s.kube.CoreV1().PersistentVolumeClaims("db").Delete(ctx, "later", metav1.DeleteOptions{}))
	shows(`later +unknown .* deleted`)
	interrupt()
	if code, rows := <-exited, regexp.MustCompile(`(?m)^data `).FindAllString(out.String(), -1); code != 0 || len(rows) != 2 {
		s.t.Errorf("exit code %d, and want one row for each holder:\n%s", code, &out)
	}
}

func noCommandTakesAnAbsentStoreForAnEmptyOne(s *stage) {
	s.wrapped("n1")
	s.claim("db/data")
	s.createPod("db/pg-0", "n1", "data")
	if s.storeFlags == nil {
		s.storeFlags = []string{"--as=stranger"}
		s.expect("audit -n db", exitCouldNotTell, "could not tell", "forbidden")
	} else {
		// It takes connections, and never answers.
		mute, err := net.Listen("tcp", "127.0.0.1:0")
		succeed(s.t, err)
		defer mute.Close()
		s.storeFlags = []string{"--store=etcd", "--etcd-endpoints=http://" + mute.Addr().String(), "--request-timeout=100ms"}
	}
	for _, line := range []string{"status -n db", "status --nodes", "explain pg-0 -n db", "check", "verify data -n db --fencing-token 1"} {
		s.expect(line, exitCouldNotTell, "could not tell")
	}
}
