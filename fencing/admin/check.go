package admin

import (
	"context"
	"time"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/check"
)

// Safety is whether a node or the control plane can be taken down now.
type Safety struct {
	Safe     bool      `json:"safe"`
	Findings []Finding `json:"findings"`
}

// Check waits for a heartbeat from every proxy, and looks for anything under way. If drained names a node, that must hold nothing.
// It keeps looking until the answer is safe or wait has passed, through a restart of the store too.
func (c *Client) Check(ctx context.Context, drained string, wait time.Duration) (safety Safety, err error) {
	return c.check(ctx, check.Question{Drained: drained}, wait)
}

// CheckWithoutController is Check for a controller that was stopped on purpose, as in a restore of etcd. That is only a warning.
func (c *Client) CheckWithoutController(ctx context.Context, drained string, wait time.Duration) (Safety, error) {
	return c.check(ctx, check.Question{Drained: drained, WithoutController: true}, wait)
}

func (c *Client) check(ctx context.Context, question check.Question, wait time.Duration) (Safety, error) {
	r, err := check.Run(ctx, c.shared(), question, wait)
	if err != nil {
		return Safety{}, err
	}
	return Safety{Safe: r.Safe, Findings: publicFindings(r.Findings)}, nil
}
