package cli

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/controller"
	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

func aTenantIsServedByTheMirror(s *stage) {
	s.apply("tenants")
	holdOnN1(s, "data")
	s.createPod("db/data-1", "n2", "data")
	s.waitOnN2("db/data", "db/data-1")
	s.claim("db/on-host", onHostPath)
	s.awaitRights("status -n db --as dba")
	s.expect("status -n db --as dba", 0, "unknown", "no controller has put its status on the claim")
	_, err := s.kube.CoreV1().Events("db").Create(s.t.Context(), &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Name: "refusal"}, InvolvedObject: corev1.ObjectReference{Kind: "Pod", Namespace: "db", Name: "data-1"},
		Type: corev1.EventTypeWarning, Reason: "FenceRefused", Message: "volume db/data is held", LastTimestamp: metav1.NewTime(ago(time.Minute)),
	}, metav1.CreateOptions{})
	succeed(s.t, err)
	s.expect("explain data-1 -n db --as dba", 0, "the proxy refused a mount 60s ago: volume db/data is held.")

	ctx, stop := context.WithCancel(s.t.Context())
	var running sync.WaitGroup
	// Not the command, which sets klog's logger and so needs a process to itself.
	running.Go(func() {
		config := controller.Config{Store: s.store, Kubernetes: s.kube, Namespace: leasetest.Namespace, Log: slog.New(slog.DiscardHandler)}
		if err := controller.Run(ctx, config); err != nil {
			s.t.Error(err)
		}
	})
	defer running.Wait()
	defer stop()
	leasetest.Eventually(s.t, "the controller has examined the driver, and mirrored the claims and the token", func() bool {
		var out screen
		s.runOn(ctx, &out, nil, "status -n db --as dba")
		pod, err := s.kube.CoreV1().Pods("db").Get(ctx, "data-0", metav1.GetOptions{})
		succeed(s.t, err)
		cluster, err := lease.Get[lease.Cluster](ctx, s.store, lease.ClusterName)
		succeed(s.t, err)
		return len(cluster.Failover) > 0 && !strings.Contains(out.String(), "unknown") && pod.Annotations["token.csi-fence.io/data"] == stageToken.String()
	})
	stop()
	running.Wait()
	s.play("tenant")
}
