package admin

import (
	"context"
	"fmt"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// Verification is whether a token was current at one moment. It may be stale by the time that anybody acts on it.
type Verification struct {
	Current bool
	Message string
}

// Verify compares a token with the claim's record, by a linearizable read.
func (c *Client) Verify(ctx context.Context, claim lease.Ref, token lease.Token) (Verification, error) {
	v, err := c.volumeOf(ctx, claim)
	if err != nil {
		return Verification{}, err
	}
	stale := func(why string) (Verification, error) {
		return Verification{Message: fmt.Sprintf("token %d is stale: volume %s %s", token, v.Subject, why)}, nil
	}
	switch {
	case token > v.Token:
		return Verification{}, fmt.Errorf("token %d is above %d, the highest on record for volume %s: it is another volume's, or the store was restored", token, v.Token, v.Subject)
	case v.Hold == nil:
		return stale("is free")
	case token < v.Token:
		return stale("is held by " + rules.Holder(v))
	case v.Hold.Policy.Scope == lease.ScopePod && v.Hold.Writer.UID == "":
		return stale("has no writer")
	}
	return Verification{Current: true, Message: fmt.Sprintf("token %d is current: volume %s is held by %s", token, v.Subject, rules.Holder(v))}, nil
}
