//go:build e2e

package e2e

import (
	"bufio"
	"context"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A mariadbLoad inserts numbered rows through any server of one app that will have them.
type mariadbLoad struct {
	stop     func()
	sessions sync.Map // by address

	sent         atomic.Int64
	mu           sync.Mutex
	acknowledged []int64
	lastServer   string
}

func mariadb(ctx context.Context, address string, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, "mariadb", append([]string{
		"--no-defaults", "--host", address, "--connect-timeout=2", "--skip-reconnect", "--batch", "--unbuffered", "--skip-column-names", "app",
	}, args...)...)
}

func (v *volume) startMariaDBLoad(t testing.TB) *mariadbLoad {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	l := &mariadbLoad{stop: func() { cancel(); running.Wait() }}
	t.Cleanup(l.stop)
	running.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(500 * time.Millisecond) {
			pods, err := v.site.CoreV1().Pods(namespace).List(ctx, meta.ListOptions{LabelSelector: "app=" + v.name})
			if err != nil {
				continue
			}
			for _, pod := range pods.Items {
				if address := pod.Status.PodIP; address != "" {
					if _, open := l.sessions.LoadOrStore(address, true); !open {
						running.Go(func() { l.insert(ctx, address) })
					}
				}
			}
		}
	})
	return l
}

// insert holds one session until it breaks, or for a few seconds: one to a node that lost power would hang.
func (l *mariadbLoad) insert(ctx context.Context, address string) {
	defer l.sessions.Delete(address)
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	cmd := mariadb(ctx, address)
	statements, _ := cmd.StdinPipe() // these fail only as Start does
	replies, _ := cmd.StdoutPipe()
	if cmd.Start() != nil {
		return
	}
	defer cmd.Wait() //nolint:errcheck // sessions are meant to break
	defer statements.Close()
	fmt.Fprintln(statements, "create table if not exists writes (id bigint primary key) engine innodb;")
	for lines := bufio.NewScanner(replies); ; time.Sleep(50 * time.Millisecond) {
		id := l.sent.Add(1)
		// The client stops at the first error, so an answer to the second statement acknowledges the first.
		if fmt.Fprintf(statements, "insert into writes values (%d); select 1;\n", id); !lines.Scan() {
			return
		}
		l.mu.Lock()
		l.acknowledged, l.lastServer = append(l.acknowledged, id), address
		l.mu.Unlock()
	}
}

func (l *mariadbLoad) count() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.acknowledged)
}

func (l *mariadbLoad) awaitRows(t testing.TB, more int) {
	t.Helper()
	want := l.count() + more
	eventually(t, "MariaDB to take rows", func() error {
		if got := l.count(); got < want {
			return fmt.Errorf("it has acknowledged %d of %d", got, want)
		}
		return nil
	})
}

func (l *mariadbLoad) finish(t testing.TB) (acknowledged, lost int) {
	t.Helper()
	l.stop()
	table, err := mariadb(t.Context(), l.lastServer, "--execute", "select id from writes").CombinedOutput()
	if err != nil {
		t.Fatalf("read the rows: %v: %s", err, table)
	}
	stored := map[string]bool{}
	for id := range strings.FieldsSeq(string(table)) {
		stored[id] = true
	}
	for _, id := range l.acknowledged {
		if !stored[fmt.Sprint(id)] {
			lost++
		}
	}
	return len(l.acknowledged), lost
}
