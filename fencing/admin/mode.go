package admin

import (
	"context"
	"time"

	modes "github.com/csi-fence/csi-fence/fencing/admin/internal/mode"
	"github.com/csi-fence/csi-fence/lease"
)

// SetMode overrides the mode of one driver or, if driver is empty, of all. An empty mode removes the override.
// It returns once every proxy reports the mode.
func (c *Client) SetMode(ctx context.Context, mode lease.Mode, driver string, limit time.Duration) error {
	return modes.Set(ctx, c.shared(), mode, driver, limit)
}

// ModePlan is how a change of mode would weaken the fence. For one that would not, it has only TwoWriters.
type ModePlan struct {
	// Observers says which proxies would stop enforcing, or may, although the order does not say observe.
	Observers []string
	// Waiters are the pods that would mount a volume beside its holder, each with its node.
	Waiters []string
	// Doubts says where more of them may be.
	Doubts []string
	// TwoWriters says which volumes have a second writer now. No mode stops it.
	TwoWriters []string
}

// PlanMode changes nothing. It takes the arguments of SetMode.
func (c *Client) PlanMode(ctx context.Context, mode lease.Mode, driver string) (ModePlan, error) {
	plan, err := modes.NewPlan(ctx, c.shared(), mode, driver)
	return ModePlan(plan), err
}

// Waiting returns the pods that the proxies of one driver, or of all, are keeping from a volume. Observe mode lets them in.
// More may wait behind each proxy whose record is unreadable. PlanMode also finds those that no proxy reports.
func (c *Client) Waiting(ctx context.Context, driver string) (pods []string, unreadable []*lease.DamagedError, err error) {
	return modes.Waiting(ctx, c.shared(), driver)
}
