package admin

import (
	"context"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/explain"
	"github.com/csi-fence/csi-fence/lease"
)

// Explanation is every reason that a pod does not start, or does not finish terminating.
type Explanation struct {
	Pod  lease.Ref `json:"pod"`
	Node string    `json:"node,omitempty"`
	// State is the pod's phase, or Terminating.
	State    string    `json:"state"`
	Findings []Finding `json:"findings"`
	// Unseen are the kinds of object that the caller may not read, and in which a reason could hide.
	Unseen []string `json:"unseen,omitempty"`
}

// RecordPlace says where records are, for advice on repairing one by hand. Set one field.
type RecordPlace struct {
	LeaseNamespace, EtcdPrefix string
}

// Explain looks at a pod. It needs rights in the pod's namespace alone, and says more with more.
func (c *Client) Explain(ctx context.Context, ref lease.Ref, records RecordPlace) (Explanation, error) {
	r, err := explain.Pod(ctx, c.shared(), ref, explain.RecordPlace(records))
	if err != nil {
		return Explanation{}, err
	}
	return Explanation{Pod: ref, Node: r.Node, State: r.State, Findings: publicFindings(r.Findings), Unseen: r.Unseen}, nil
}

// PodsOf returns the pods of a workload, or those that use a PersistentVolumeClaim, with the pending ones first.
// It leaves out those that have finished, unless all have.
func (c *Client) PodsOf(ctx context.Context, kind string, ref lease.Ref) ([]lease.Ref, error) {
	return explain.PodsOf(ctx, c.shared(), kind, ref)
}
