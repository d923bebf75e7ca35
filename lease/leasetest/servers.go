// Package leasetest is the conformance suite for stores, and starts real servers for tests.
package leasetest

import (
	"net"
	"net/url"
	"os/exec"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

// Namespace is where StartAPIServer has made room for records.
const Namespace = "csi-fence-system"

const patience = time.Minute

// Eventually polls until done reports true, and fails the test if that takes a minute.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// StartAPIServer runs the kube-apiserver and etcd from PATH until the test ends. RBAC is on.
func StartAPIServer(t testing.TB, flags map[string]string) *envtest.Environment {
	t.Helper()
	server := &envtest.APIServer{Path: lookPath(t, "kube-apiserver")}
	listenAt := url.URL{Host: ReserveAddress(t)}
	server.SecureServing.Address, server.SecureServing.Port = listenAt.Hostname(), listenAt.Port()
	for flag, value := range flags {
		server.Configure().Set(flag, value)
	}
	etcd := &envtest.Etcd{Path: lookPath(t, "etcd"), URL: &url.URL{Scheme: "http", Host: ReserveAddress(t)}}
	env := &envtest.Environment{
		ControlPlane:             envtest.ControlPlane{APIServer: server, Etcd: etcd},
		UseExistingCluster:       new(false),
		ControlPlaneStartTimeout: 3 * patience,
		ControlPlaneStopTimeout:  patience,
	}
	config, err := env.Start()
	must(t, err)
	t.Cleanup(func() { must(t, env.Stop()) })
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: Namespace}}
	_, err = kubernetes.NewForConfigOrDie(config).CoreV1().Namespaces().Create(t.Context(), namespace, metav1.CreateOptions{})
	must(t, err)
	return env
}

// StartEtcd runs the etcd from PATH until the test ends, and returns its client address as HOST:PORT.
// The scheme is http or https; https needs certificates among the flags.
func StartEtcd(t testing.TB, scheme string, flags ...string) string {
	t.Helper()
	// A lone member has no peer to find it, so it can take any port.
	address, peer := ReserveAddress(t), "http://127.0.0.1:0"
	etcd := exec.Command(lookPath(t, "etcd"), append(flags,
		"--data-dir", t.TempDir(), "--listen-client-urls", scheme+"://"+address, "--advertise-client-urls", scheme+"://"+address,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer)...)
	must(t, etcd.Start())
	t.Cleanup(func() {
		_ = etcd.Process.Signal(syscall.SIGKILL)
		_ = etcd.Wait()
	})
	Eventually(t, "etcd listens", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	return address
}

// Compact discards all of an etcd's history.
func Compact(t testing.TB, config clientv3.Config) {
	t.Helper()
	client, err := clientv3.New(config)
	must(t, err)
	defer client.Close()
	now, err := client.Get(t.Context(), "any key")
	must(t, err)
	_, err = client.Compact(t.Context(), now.Header.Revision)
	must(t, err)
}

func lookPath(t testing.TB, program string) string {
	t.Helper()
	path, err := exec.LookPath(program)
	if err != nil {
		t.Fatalf("%v: `make test` installs it", err)
	}
	return path
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
