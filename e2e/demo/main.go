// Command demo replaces a database's pod twice, without the fence and with it, and counts the rows that are lost.
//
// The proxies are real processes and etcd is real. kubelet and the driver are stand-ins, so it needs no root.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
)

// phase is how long the databases write between two steps.
const phase = time.Second

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: demo PATH-OF-CSI-FENCE")
		os.Exit(2)
	}
	if err := run(os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, "\nFAILED:", err)
		os.Exit(1)
	}
}

type demo struct {
	binary     string
	storeFlags []string
	storage    *rig.Storage
	n1, n2     *rig.Node
}

func run(binary string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	dir, err := os.MkdirTemp("", "demo")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	etcd, err := startEtcd(ctx, filepath.Join(dir, "etcd"))
	if err != nil {
		return fmt.Errorf("start etcd: %w", err)
	}
	defer etcd.Close()

	d := demo{
		binary: binary, storage: &rig.Storage{Dir: filepath.Join(dir, "storage")},
		storeFlags: []string{"--store", "etcd", "--etcd-endpoints", "http://" + etcd.Clients[0].Addr().String()},
	}
	for name, node := range map[string]**rig.Node{"n1": &d.n1, "n2": &d.n2} {
		if *node, err = rig.NewNode(filepath.Join(dir, name), name, "demo.csi-fence.io", d.storage); err != nil {
			return err
		}
		defer (*node).Stop()
		if err := (*node).Driver.Start(); err != nil {
			return err
		}
	}
	fmt.Println("Two nodes can reach one volume. A database's pod is replaced, and the old pod is slow to stop.")
	if err := d.unfenced(ctx); err != nil {
		return err
	}
	return d.fenced(ctx)
}

func pods(volumeID string) (old, replacement rig.Mount) {
	volume := rig.Volume{ID: volumeID, PV: volumeID}
	return rig.Mount{Volume: volume, Pod: "db-old"}, rig.Mount{Volume: volume, Pod: "db-new"}
}

func (d demo) unfenced(ctx context.Context) error {
	fmt.Println("\n1. Without csi-fence")
	old, replacement := pods("unfenced-data")
	first, err := startPod(ctx, d.n1.Name, d.n1.Unfenced(), old)
	if err != nil {
		return err
	}
	time.Sleep(phase)
	second, err := startPod(ctx, d.n2.Name, d.n2.Unfenced(), replacement)
	if err != nil {
		return err
	}
	time.Sleep(phase)
	if err := errors.Join(first.stop(ctx), second.stop(ctx)); err != nil {
		return err
	}
	lost, err := d.judge(old.ID, first, second)
	if err == nil && lost == 0 {
		return errors.New("two writers did no damage, so the fenced run would prove nothing")
	}
	return err
}

func (d demo) fenced(ctx context.Context) error {
	fmt.Println("\n2. With a csi-fence proxy between kubelet and the driver on each node")
	if err := errors.Join(d.n1.StartProxy(d.binary, d.storeFlags...), d.n2.StartProxy(d.binary, d.storeFlags...)); err != nil {
		return err
	}
	old, replacement := pods("data")
	first, err := startPod(ctx, d.n1.Name, d.n1.Kubelet, old)
	if err != nil {
		return err
	}
	if err := d.showRefusal(ctx, replacement); err != nil {
		return err
	}

	// kubelet asks again, and this time the call is still open when the old pod stops.
	var second *pod
	started := make(chan error, 1)
	go func() {
		var err error
		second, err = startPod(ctx, d.n2.Name, d.n2.Kubelet, replacement)
		started <- err
	}()
	if err := d.showStatus(); err != nil {
		return err
	}
	time.Sleep(phase)
	if err := first.stop(ctx); err != nil {
		return err
	}
	if err := <-started; err != nil {
		return err
	}
	time.Sleep(phase)
	if err := errors.Join(d.showStatus(), second.stop(ctx)); err != nil {
		return err
	}
	say("The handover took %s, from the last write to the first.", second.db.first.Sub(first.db.last).Round(time.Millisecond))
	lost, err := d.judge(old.ID, first, second)
	if lost > 0 {
		err = errors.Join(err, errors.New("rows were lost behind the fence"))
	}
	return errors.Join(err, d.storage.Overlap(old.ID))
}

func (d demo) showRefusal(ctx context.Context, m rig.Mount) error {
	ctx, cancel := context.WithTimeout(ctx, 3*phase)
	defer cancel()
	answer := status.Convert(d.n2.Kubelet.Mount(ctx, m))
	if answer.Code() != codes.Aborted {
		return fmt.Errorf("the second writer was not refused, and got %s %s", answer.Code(), answer.Message())
	}
	say("%s is refused on %s:\n  %s", m.Pod, d.n2.Name, strings.ReplaceAll(answer.Message(), ". ", ".\n  "))
	return nil
}

func (d demo) showStatus() error {
	table, err := rig.Command(d.binary, slices.Concat([]string{"status"}, d.storeFlags)...).CombinedOutput()
	say("\n$ csi-fence status\n%s", table)
	return err
}

func (d demo) judge(volumeID string, first, second *pod) (int, error) {
	acknowledged, lost, err := countRows(d.storage.Path(volumeID), first.db, second.db)
	say("=> %d of %d acknowledged rows were lost.", lost, acknowledged)
	return lost, err
}

type pod struct {
	kubelet rig.Kubelet
	mount   rig.Mount
	db      *database
}

func startPod(ctx context.Context, node string, kubelet rig.Kubelet, m rig.Mount) (*pod, error) {
	if err := kubelet.Mount(ctx, m); err != nil {
		return nil, err
	}
	if err := kubelet.SetRunning(m.Pod, true); err != nil {
		return nil, err
	}
	say("%s mounts the volume on %s, and writes.", m.Pod, node)
	db, err := startDatabase(ctx, string(m.Pod), kubelet.TargetPath(m))
	return &pod{kubelet: kubelet, mount: m, db: db}, err
}

func (p *pod) stop(ctx context.Context) error {
	say("%s stops.", p.mount.Pod)
	return errors.Join(p.db.stop(), p.kubelet.RemoveCgroup(p.mount.Pod), p.kubelet.Unmount(ctx, p.mount))
}

func say(format string, args ...any) {
	var text strings.Builder
	for line := range strings.SplitSeq(fmt.Sprintf(format, args...), "\n") {
		fmt.Fprintln(&text, strings.TrimRight("   "+line, " "))
	}
	fmt.Print(text.String())
}
