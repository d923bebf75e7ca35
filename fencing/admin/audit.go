package admin

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/audit"
)

// Inventory is the objects that an audit looks at, from a cluster or from files.
type Inventory struct {
	objects audit.Inventory
}

// Inventory lists one namespace, or all if it is empty. It reads nothing of csi-fence's, so it works before that is installed.
func (c *Client) Inventory(ctx context.Context, namespace string) (*Inventory, error) {
	objects, err := audit.ReadInventory(ctx, c.shared(), namespace)
	if err != nil {
		return nil, err
	}
	return &Inventory{objects: *objects}, nil
}

// Add takes in an object from a file, in place of an earlier one of its name. It ignores objects that have no bearing on volumes.
// decode fills a typed object, and namespace is for one that has none.
func (inv *Inventory) Add(kind metav1.TypeMeta, namespace string, decode func(any) error) error {
	return inv.objects.Add(kind, namespace, decode)
}

// Audit is what can get two writers, and what enforcing would block.
type Audit struct {
	// Clean means that no finding is a problem or a warning.
	Clean     bool      `json:"clean"`
	Workloads int       `json:"workloads"`
	Claims    int       `json:"claims"`
	Findings  []Finding `json:"findings"`
}

// Audit fails only where it found nothing and could not see enough to call that clean.
func (inv *Inventory) Audit() (Audit, error) {
	r, err := inv.objects.Audit()
	if err != nil {
		return Audit{}, err
	}
	return Audit{Clean: r.Clean, Workloads: r.Workloads, Claims: r.Claims, Findings: publicFindings(r.Findings)}, nil
}
