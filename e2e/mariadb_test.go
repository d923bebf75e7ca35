//go:build e2e

package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
)

// A mariadbLoad inserts numbered rows through any server of one app that will have them.
type mariadbLoad struct {
	*sessions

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
	l := &mariadbLoad{}
	l.sessions = v.keepSessions(t, l.insert)
	return l
}

// insert holds one session until it breaks, or for a few seconds: one to a node that lost power would hang.
func (l *mariadbLoad) insert(ctx context.Context, _ writelog.Writer, address string) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	const opening = "create table if not exists writes (id bigint primary key) engine innodb;\n"
	converse(mariadb(ctx, address), opening, func(statements io.Writer, replies *bufio.Scanner) bool {
		id := l.sent.Add(1)
		// The client stops at the first error, so an answer to the second statement acknowledges the first.
		if fmt.Fprintf(statements, "insert into writes values (%d); select 1;\n", id); !replies.Scan() {
			return false
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.acknowledged, l.lastServer = append(l.acknowledged, id), address
		return true
	})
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
