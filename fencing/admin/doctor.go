package admin

import (
	"context"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/doctor"
)

// Doctor checks the installation in c.Namespace. It is sound if no finding is a Problem or a Warning.
func (c *Client) Doctor(ctx context.Context) ([]Finding, error) {
	findings, err := doctor.Run(ctx, c.shared())
	return publicFindings(findings), err
}

// DriverValues returns the chart's values that would wrap the cluster's drivers, as YAML, and says which drivers it left out.
func (c *Client) DriverValues(ctx context.Context) (values []byte, leftOut []string, err error) {
	return doctor.Values(ctx, c.shared())
}
