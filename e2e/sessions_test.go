//go:build e2e

package e2e

import (
	"bufio"
	"context"
	"io"
	"os/exec"
	"sync"
	"testing"
	"time"

	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
)

// sessions are a database client's, one to each pod of a volume's app.
type sessions struct {
	// stop ends them all, and waits.
	stop func()

	mu        sync.Mutex
	open      map[writelog.Writer]context.CancelFunc
	addresses map[writelog.Writer]string
}

// keepSessions runs session for each pod that has an address, and again whenever it returns.
func (v *volume) keepSessions(t testing.TB, session func(ctx context.Context, server writelog.Writer, address string)) *sessions {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	s := &sessions{
		stop: func() { cancel(); running.Wait() },
		open: map[writelog.Writer]context.CancelFunc{}, addresses: map[writelog.Writer]string{},
	}
	t.Cleanup(s.stop)
	running.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(300 * time.Millisecond) {
			pods, err := v.site.CoreV1().Pods(namespace).List(ctx, meta.ListOptions{LabelSelector: "app=" + v.name})
			if err != nil {
				continue // sessions outlast an outage of the API server
			}
			s.mu.Lock()
			for _, pod := range pods.Items {
				server := writelog.Writer{Pod: pod.Name, UID: string(pod.UID), Node: pod.Spec.NodeName}
				if pod.Status.PodIP != "" && s.open[server] == nil {
					ctx, hangUp := context.WithCancel(ctx)
					s.open[server], s.addresses[server] = hangUp, pod.Status.PodIP
					running.Go(func() {
						defer s.hangUpAndForget(server)
						session(ctx, server, pod.Status.PodIP)
					})
				}
			}
			s.mu.Unlock()
		}
	})
	return s
}

func (s *sessions) hangUpAndForget(server writelog.Writer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open[server]()
	delete(s.open, server)
}

// hangUp ends the session that keeps a terminating server from shutting down.
func (s *sessions) hangUp(server writelog.Writer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if hangUp := s.open[server]; hangUp != nil {
		hangUp()
	}
}

// converse starts a database's own client, sends it the opening, and repeats exchange until that fails.
func converse(client *exec.Cmd, opening string, exchange func(statements io.Writer, replies *bufio.Scanner) (ok bool)) {
	statements, _ := client.StdinPipe() // these fail only as Start does
	replies, _ := client.StdoutPipe()
	if client.Start() != nil {
		return
	}
	defer client.Wait() //nolint:errcheck // sessions are meant to break
	defer statements.Close()
	_, _ = io.WriteString(statements, opening) // the first exchange fails if this did
	for lines := bufio.NewScanner(replies); exchange(statements, lines); {
		time.Sleep(50 * time.Millisecond)
	}
}
