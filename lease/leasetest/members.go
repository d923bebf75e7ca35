package leasetest

import (
	"context"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"
)

// Member is one etcd of a cluster.
type Member struct {
	// Address is where clients connect, as HOST:PORT, and URL is the same with its scheme.
	Address, URL string

	t       testing.TB
	flags   []string
	process *exec.Cmd

	mu      sync.Mutex
	joined  context.Context // ends when the member is isolated
	isolate context.CancelFunc
}

// StartEtcdCluster runs members of the etcd from PATH until the test ends, and returns when all are healthy.
func StartEtcdCluster(t testing.TB, size int) []*Member {
	t.Helper()
	members, byPeerURL := make([]*Member, size), map[string]*Member{}
	var initial []string
	var fronts []*httptest.Server
	for i := range members {
		address, peerAddress, name := ReserveAddress(t), ReserveAddress(t), string(rune('a'+i))
		m := &Member{Address: address, URL: "http://" + address, t: t}
		m.Rejoin()
		front := httptest.NewUnstartedServer(m.peerRelay(peerAddress, byPeerURL))
		t.Cleanup(front.Close)
		peerURL := "http://" + front.Listener.Addr().String()
		m.flags = []string{
			"--name", name, "--data-dir", t.TempDir(), "--pre-vote", "--log-level", "fatal",
			"--listen-client-urls", m.URL, "--advertise-client-urls", m.URL,
			"--listen-peer-urls", "http://" + peerAddress, "--initial-advertise-peer-urls", peerURL,
		}
		members[i], byPeerURL[peerURL], initial, fronts = m, m, append(initial, name+"="+peerURL), append(fronts, front)
	}
	for _, front := range fronts {
		front.Start() // Only now, since they read byPeerURL.
	}
	for _, m := range members {
		m.flags = append(m.flags, "--initial-cluster", strings.Join(initial, ","))
		m.Start()
		t.Cleanup(m.Kill)
	}
	for _, m := range members {
		m.AwaitHealthy()
	}
	return members
}

// peerRelay carries what the other members send to m, unless m or the sender is isolated.
func (m *Member) peerRelay(address string, byPeerURL map[string]*Member) http.Handler {
	relay := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	relay.FlushInterval, relay.ErrorLog = -1, log.New(io.Discard, "", 0)
	relay.ErrorHandler = func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) }
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		for _, end := range []*Member{m, byPeerURL[r.Header.Get("X-PeerURLs")]} {
			if end == nil {
				continue
			}
			end.mu.Lock()
			joined := end.joined
			end.mu.Unlock()
			if joined.Err() != nil {
				panic(http.ErrAbortHandler)
			}
			defer context.AfterFunc(joined, cancel)()
		}
		relay.ServeHTTP(w, r.WithContext(ctx))
	})
}

// Isolate cuts the member off from the other members. Clients still reach it.
func (m *Member) Isolate() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.isolate()
}

// Rejoin undoes Isolate.
func (m *Member) Rejoin() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.joined, m.isolate = context.WithCancel(context.Background())
}

// Start runs the member again after Kill.
func (m *Member) Start() {
	m.process = exec.Command(lookPath(m.t, "etcd"), m.flags...)
	m.process.Stderr = m.t.Output() // One that cannot start says why.
	must(m.t, m.process.Start())
}

// Kill ends the member's process, and keeps its data.
func (m *Member) Kill() {
	_ = m.process.Process.Kill() // It may have ended already.
	_ = m.process.Wait()
}

// Signal signals the member's process.
func (m *Member) Signal(signal os.Signal) { must(m.t, m.process.Process.Signal(signal)) }

// AwaitHealthy returns once the member can reach a quorum.
func (m *Member) AwaitHealthy() {
	Eventually(m.t, "the etcd member is healthy", func() bool {
		reply, err := (&http.Client{Timeout: 2 * time.Second}).Get(m.URL + "/health")
		return err == nil && reply.Body.Close() == nil && reply.StatusCode == http.StatusOK
	})
}
