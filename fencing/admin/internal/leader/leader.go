// Package leader tells whether a controller is running, by the Lease that the leading one renews.
package leader

import (
	"context"
	"errors"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/poll"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
)

// State is what is known of the controller.
type State int

// The states.
const (
	// Unknown is for a caller who may not read the Lease, or has no Kubernetes.
	Unknown State = iota
	Running
	Stopped
	// NeverRan means that there is no Lease.
	NeverRan
)

// IsDown reports whether no controller runs, for certain.
func (s State) IsDown() bool { return s == Stopped || s == NeverRan }

const (
	// staleAfter allows for a change of leader, and for clocks that differ a little.
	staleAfter = 30 * time.Second
	// watchFor is over two renewals.
	watchFor = 5 * time.Second
)

// Sighting is one reading of the Lease.
type Sighting struct {
	// State compares the controller's clock with ours, so it is only for display.
	State   State
	renewed time.Time
}

// Look reads the Lease once.
func Look(ctx context.Context, c *client.Client) Sighting {
	lease, state := find(ctx, c)
	switch {
	case lease == nil:
		return Sighting{State: state}
	case lease.Spec.RenewTime == nil || lease.Spec.HolderIdentity == nil || *lease.Spec.HolderIdentity == "":
		return Sighting{State: Stopped}
	case c.Now().Sub(lease.Spec.RenewTime.Time) > staleAfter:
		return Sighting{Stopped, lease.Spec.RenewTime.Time}
	default:
		return Sighting{Running, lease.Spec.RenewTime.Time}
	}
}

// Confirm believes no clock. It waits a few seconds at most for the Lease to be renewed since s.
func (s Sighting) Confirm(ctx context.Context, c *client.Client) (state State, err error) {
	if s.State == Unknown || s.State == NeverRan {
		return s.State, nil
	}
	err = poll.Until(ctx, watchFor, func() (bool, error) {
		now := Look(ctx, c)
		return !now.renewed.IsZero() && !now.renewed.Equal(s.renewed), nil
	})
	if errors.Is(err, poll.ErrTimeout) {
		return Stopped, nil
	}
	return Running, err
}

// find also looks in other namespaces: with the etcd store, nothing else makes a caller name the right one.
func find(ctx context.Context, c *client.Client) (*coordinationv1.Lease, State) {
	if c.Kube == nil {
		return nil, Unknown
	}
	missing := Unknown
	if c.Namespace != "" {
		lease, err := c.Kube.CoordinationV1().Leases(c.Namespace).Get(ctx, cluster.ElectionLease, metav1.GetOptions{})
		if err == nil {
			return lease, Unknown
		} else if apierrors.IsNotFound(err) {
			missing = NeverRan
		}
	}
	named := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, cluster.ElectionLease).String()}
	switch list, err := c.Kube.CoordinationV1().Leases("").List(ctx, named); {
	case err != nil:
		return nil, missing
	case len(list.Items) == 0:
		return nil, NeverRan
	default:
		return &list.Items[0], Unknown
	}
}
