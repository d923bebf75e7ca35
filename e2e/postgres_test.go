//go:build e2e

package e2e

import (
	"bufio"
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	core "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
)

//go:embed testdata/postgres.sh
var postgresScript string

// postgresPod returns a pod, named as the volume, that runs PostgreSQL on it.
func (v *volume) postgresPod(options ...podOption) *core.Pod {
	return v.writerPod(v.name, append(options, running(postgresScript))...)
}

// withWriter keeps the writer beside a database, which falls idle when no client can reach it.
func withWriter(pod *core.Pod) {
	writer := *pod.Spec.Containers[0].DeepCopy()
	writer.Name = "writer"
	pod.Spec.Containers = append(pod.Spec.Containers, writer)
}

// A load inserts rows through every server of one app that will have it, and remembers those that were acknowledged.
type load struct {
	*sessions
	volume *volume

	mu           sync.Mutex
	acknowledged writelog.Log
}

func (v *volume) startLoad(t testing.TB) *load {
	l := &load{volume: v}
	l.sessions = v.keepSessions(t, l.insert)
	return l
}

func psql(ctx context.Context, address string, args ...string) *exec.Cmd {
	// Without the TCP timeouts, a session to a node that lost power would outlast the pod's return.
	connection := "host=" + address + " user=db dbname=postgres connect_timeout=2 sslmode=disable keepalives_idle=3 keepalives_interval=1 tcp_user_timeout=10000"
	programs, _ := filepath.Glob("/usr/lib/postgresql/*/bin/psql") // the one on PATH starts Perl first
	return exec.CommandContext(ctx, append(programs, "psql")[0], append([]string{"--no-psqlrc", "--no-align", "--tuples-only", "--set=ON_ERROR_STOP=1", connection}, args...)...)
}

// insert holds one session until it breaks.
func (l *load) insert(ctx context.Context, server writelog.Writer, address string) {
	converse(psql(ctx, address), "", func(statements io.Writer, replies *bufio.Scanner) bool {
		row := writelog.Entry{Writer: server, UnixNano: time.Now().UnixNano()}
		// A pod's address is used again by later pods, so each server vouches for its own name.
		fmt.Fprintf(statements, "insert into writes select %d, '%s', '%s', '%s' where current_setting('cluster_name') = '%[3]s';\n",
			row.UnixNano, row.Pod, row.UID, row.Node)
		if !replies.Scan() || replies.Text() != "INSERT 0 1" {
			return false
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.acknowledged = append(l.acknowledged, row)
		return true
	})
}

func (l *load) history() writelog.Log {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.acknowledged)
}

// awaitRows returns a server, other than these, once it has acknowledged this many more rows.
func (l *load) awaitRows(t testing.TB, count int, not ...writelog.Writer) writelog.Writer {
	t.Helper()
	var found writelog.Writer
	seen := len(l.history())
	eventually(t, fmt.Sprintf("%d rows in %s from any server but %v", count, l.volume.name, not), func() error {
		rows := map[writelog.Writer]int{}
		for _, row := range l.history()[seen:] {
			if rows[row.Writer]++; rows[row.Writer] >= count && !slices.Contains(not, row.Writer) {
				found = row.Writer
				return nil
			}
		}
		return fmt.Errorf("rows so far: %v", rows)
	})
	return found
}

// finish ends the load, and returns the rows that a server has and those that were acknowledged.
func (l *load) finish(t testing.TB, server writelog.Writer) (stored, acknowledged writelog.Log) {
	t.Helper()
	l.stop()
	table, err := psql(t.Context(), l.addresses[server], "--field-separator= ", "--command=select * from writes order by nanos").CombinedOutput()
	if err != nil {
		t.Fatalf("read the rows: %v: %s", err, table)
	}
	for line := range strings.Lines(string(table)) {
		var row writelog.Entry
		_, err := fmt.Sscan(line, &row.UnixNano, &row.Pod, &row.UID, &row.Node)
		must(t, err)
		stored = append(stored, row)
	}
	// A partition can hold back the reply to a row that was committed before it.
	return stored, slices.SortedFunc(slices.Values(l.history()), func(a, b writelog.Entry) int { return cmp.Compare(a.UnixNano, b.UnixNano) })
}

// judge checks that no two servers took rows at once, that the last has them all, and that their nodes wrote in turn.
func (l *load) judge(t testing.TB, servers ...writelog.Writer) {
	t.Helper()
	stored, acknowledged := l.finish(t, servers[len(servers)-1])
	t.Logf("%d rows acknowledged, %d of them lost", len(acknowledged), len(writelog.Lost(stored, acknowledged)))
	if err := writelog.Judge(stored, acknowledged); err != nil {
		t.Error(err)
	}
	l.volume.wantTurns(t, acknowledged, servers)
}
