// Package bundle writes one archive with what somebody needs to look into a fault.
//
// It copies no Kubernetes object whole. Each file has only the fields that are named here, so no Secret, environment value,
// mount flag or volume context can get in. Drivers print those in their logs and errors, so it takes only csi-fence's own logs and Events.
package bundle

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"time"

	"github.com/csi-fence/csi-fence/cmd/internal/history"
	"github.com/csi-fence/csi-fence/deploy/manifest"
	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
)

type archive struct {
	files *tar.Writer
	date  time.Time
	// missing says what could not be read. writeErr is why the archive is of no use.
	missing  []string
	writeErr error
}

// Write writes a gzipped tar archive. A bundle is most needed when things are broken, so it goes on without the parts that it cannot read.
func Write(ctx context.Context, w io.Writer, c *admin.Client, version string) (missing []string, err error) {
	zipped := gzip.NewWriter(w)
	a := &archive{files: tar.NewWriter(zipped), date: c.Now()}
	a.add("version.txt", []byte(version+"\n"), nil)
	addRecords(ctx, a, c.Store, func(v lease.Volume) string { return "volumes/" + fileName(v.String(), string(v.Name())) })
	addRecords(ctx, a, c.Store, func(n lease.Node) string { return "nodes/" + fileName(n.Node, n.Driver, string(n.Name())) })
	addRecords(ctx, a, c.Store, func(lease.Cluster) string { return "cluster" })
	addJSON(a, "status.json", func() (admin.Status, error) { return c.Status(ctx, admin.Selection{}) })
	addJSON(a, "nodes.json", func() (admin.NodeStatus, error) { return c.Nodes(ctx, "") })
	addJSON(a, "history.json", func() (history.Report, error) { return history.Read(ctx, c.Store, lease.Ref{}) })
	addJSON(a, "check.json", func() (admin.Safety, error) { return c.Check(ctx, "", 0) })
	if c.Kube != nil {
		addJSON(a, "doctor.json", func() ([]admin.Finding, error) { return c.Doctor(ctx) })
		addJSON(a, "versions.json", func() (versions, error) { return readVersions(ctx, c.Kube) })
		addJSON(a, "events.json", func() ([]event, error) { return readEvents(ctx, c.Kube) })
		addPods(ctx, a, c)
	}
	if len(a.missing) > 0 {
		a.add("missing.txt", []byte(strings.Join(a.missing, "\n")+"\n"), nil)
	}
	return a.missing, errors.Join(ctx.Err(), a.writeErr, a.files.Close(), zipped.Close())
}

func (a *archive) add(name string, content []byte, readErr error) {
	if readErr != nil {
		a.missing = append(a.missing, fmt.Sprintf("%s is missing: %v", name, readErr))
		return
	}
	if a.writeErr == nil {
		a.writeErr = a.files.WriteHeader(&tar.Header{Name: "csi-fence-support/" + name, Mode: 0o644, Size: int64(len(content)), ModTime: a.date})
	}
	if a.writeErr == nil {
		_, a.writeErr = a.files.Write(content)
	}
}

func addJSON[T any](a *archive, name string, read func() (T, error)) {
	var content []byte
	value, err := read()
	if err == nil {
		content, err = manifest.ToJSON(value)
	}
	a.add(name, content, err)
}

func addRecords[V lease.Value](ctx context.Context, a *archive, store lease.Store, name func(V) string) {
	values, damaged, err := lease.List[V](ctx, store)
	if err != nil {
		var kind V
		a.add("each "+string(kind.Name().Kind())+" record", nil, err)
	}
	for _, v := range values {
		addJSON(a, "records/"+name(v)+".json", func() (V, error) { return v, nil })
	}
	for _, damage := range damaged {
		a.add("records/damaged/"+fileName(string(damage.Name))+".txt", []byte(damage.Error()+"\n"), nil)
	}
}

var unsafeInName = regexp.MustCompile(`[^\w.-]+`)

// fileName keeps a volume's ID, which can be any text, from naming another directory.
func fileName(parts ...string) string {
	for i, part := range parts {
		parts[i] = fmt.Sprintf("%.70s", strings.Trim(unsafeInName.ReplaceAllString(part, "_"), "_.-"))
	}
	return strings.Join(parts, "_")
}
