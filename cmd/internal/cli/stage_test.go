package cli

import (
	"bytes"
	"context"
	"encoding/csv"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/etcd"
	"github.com/csi-fence/csi-fence/lease/kube"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

var updateTranscripts = flag.Bool("update-transcripts", false, "rewrite the output in testdata/transcripts")

// stageTime is what the commands' wall clock says throughout.
var stageTime = time.Date(2026, 3, 14, 9, 0, 0, 0, time.UTC)

func ago(d time.Duration) time.Time { return stageTime.Add(-d) }

// theatre is a real API server and a real etcd, on which scenes are set one after another.
type theatre struct {
	env         *envtest.Environment
	config      *rest.Config
	kube        kubernetes.Interface
	kubeconfig  string
	etcdAddress string
}

func openTheatre(t testing.TB) *theatre {
	wallClock = func() time.Time { return stageTime }
	t.Cleanup(func() { wallClock = time.Now })
	// With no controllers, nothing would remove the finalizers and taints that these plugins add.
	env := leasetest.StartAPIServer(t, map[string]string{"disable-admission-plugins": "ServiceAccount,StorageObjectInUseProtection,TaintNodesByCondition"})
	th := &theatre{env: env, config: rest.CopyConfig(env.Config), etcdAddress: leasetest.StartEtcd(t, "http")}
	th.config.QPS, th.config.WarningHandler = -1, rest.NoWarnings{}
	th.kube = kubernetes.NewForConfigOrDie(th.config)
	th.kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
	succeed(t, os.WriteFile(th.kubeconfig, env.KubeConfig, 0o600))
	return th
}

// stage is the theatre as one scene finds it: with no objects and no records.
type stage struct {
	*theatre
	t          testing.TB
	store      lease.Store
	storeFlags []string
}

func (th *theatre) newStage(t testing.TB, kind storeKind) *stage {
	s := &stage{theatre: th, t: t}
	var err error
	if kind == kubeStore {
		s.store, err = kube.New(th.config, leasetest.Namespace)
	} else {
		endpoint := "http://" + th.etcdAddress
		s.storeFlags = []string{"--store=etcd", "--etcd-endpoints=" + endpoint}
		var store *etcd.Store
		store, err = etcd.New(etcd.Config{Endpoints: []string{endpoint}, Prefix: "/csi-fence"})
		t.Cleanup(func() { succeed(t, store.Close()) })
		s.store = store
	}
	succeed(t, err)
	s.clear()
	t.Setenv("KUBECONFIG", th.kubeconfig)
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	return s
}

// screen is a terminal that can be read while a command writes to it.
type screen struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (s *screen) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func (s *screen) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

// runOn runs a command line, in which double quotes group words, and returns its exit code.
func (s *stage) runOn(ctx context.Context, out *screen, in io.Reader, line string) int {
	words := csv.NewReader(strings.NewReader(line))
	words.Comma = ' '
	args, err := words.Read()
	if err != nil {
		s.t.Errorf("command line %q: %v", line, err)
		return -1
	}
	verbs := 1
	if len(args) > 1 && (args[0] == "maintenance" || args[0] == "mode" && args[1] == "status") {
		verbs = 2
	}
	root := newRootCommand()
	root.SetArgs(slices.Insert(args, verbs, s.storeFlags...))
	root.SetIn(in)
	root.SetOut(out)
	root.SetErr(out)
	return run(ctx, root)
}

// expect runs a command line, and fails unless it exits with code and prints each of the phrases.
func (s *stage) expect(line string, code int, phrases ...string) {
	s.t.Helper()
	s.expectNone(line, code, phrases)
}

// expectNone is expect, and also fails if the command prints any of the unwanted phrases.
func (s *stage) expectNone(line string, code int, phrases []string, unwanted ...string) {
	s.t.Helper()
	var out screen
	if got := s.runOn(s.t.Context(), &out, strings.NewReader(""), line); got != code {
		s.t.Fatalf("%s: exit code %d, want %d:\n%s", line, got, code, &out)
	}
	s.requirePhrases(out.String(), phrases...)
	for _, phrase := range unwanted {
		if strings.Contains(out.String(), phrase) {
			s.t.Errorf("%s: %q in:\n%s", line, phrase, &out)
		}
	}
}

func (s *stage) requirePhrases(output string, phrases ...string) {
	s.t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(output, phrase) {
			s.t.Errorf("no %q in:\n%s", phrase, output)
		}
	}
}

// raceWithProxies is progress that a command leaves out if the proxies are quicker than its first look.
var raceWithProxies = regexp.MustCompile(`(?m)^Waiting for every proxy .*\n`)

// play runs the commands of a transcript, and compares what they print with the rest of it.
// A line "$ echo TEXT | csi-fence ..." types TEXT.
func (s *stage) play(name string) {
	s.t.Helper()
	path := filepath.Join("testdata", "transcripts", name+".txt")
	want, err := os.ReadFile(path)
	succeed(s.t, err)
	var out screen
	for line := range strings.Lines(string(want)) {
		if !strings.HasPrefix(line, "$ ") {
			continue
		}
		if out.String() != "" {
			fmt.Fprintln(&out)
		}
		fmt.Fprint(&out, line)
		piped, command, _ := strings.Cut(strings.TrimSpace(line), "csi-fence ")
		typed := strings.TrimSuffix(strings.TrimPrefix(strings.TrimPrefix(piped, "$ "), "echo "), " | ")
		if code := s.runOn(s.t.Context(), &out, strings.NewReader(typed), command); code != 0 {
			fmt.Fprintf(&out, "[exit %d]\n", code)
		}
	}
	got := raceWithProxies.ReplaceAllString(out.String(), "")
	if *updateTranscripts {
		succeed(s.t, os.WriteFile(path, []byte(got), 0o644))
	} else if diff := cmp.Diff(strings.Split(string(want), "\n"), strings.Split(got, "\n")); diff != "" {
		s.t.Errorf("%s (-want +got); -update-transcripts rewrites it:\n%s", path, diff)
	}
}

// follow runs the kubectl commands that a command advises for one kind of finding, as a person would paste them.
func (s *stage) follow(line string, code admin.Code) {
	s.t.Helper()
	s.take(s.advice(line, code))
}

func (s *stage) advice(line string, code admin.Code) []admin.Step {
	s.t.Helper()
	var out screen
	s.runOn(s.t.Context(), &out, nil, line+" -o json")
	var answer struct{ Findings []admin.Finding }
	succeed(s.t, json.Unmarshal([]byte(out.String()), &answer))
	i := slices.IndexFunc(answer.Findings, func(f admin.Finding) bool { return f.Code == code })
	if i < 0 {
		s.t.Fatalf("%s: no finding %s in:\n%s", line, code, &out)
	}
	return answer.Findings[i].Next
}

func (s *stage) take(steps []admin.Step) {
	s.t.Helper()
	for _, step := range steps {
		if strings.HasPrefix(step.Command, "kubectl ") || strings.HasPrefix(step.Command, "cat ") {
			shell := exec.CommandContext(s.t.Context(), "sh", "-c", step.Command)
			shell.Dir = filepath.Dir(s.kubeconfig)
			shell.Stdin, shell.Env = strings.NewReader(step.Manifest), append(os.Environ(), "KUBECACHEDIR="+filepath.Dir(s.kubeconfig))
			if output, err := shell.CombinedOutput(); err != nil {
				s.t.Fatalf("%s: %v:\n%s", step.Command, err, output)
			}
		}
	}
}

func succeed(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
