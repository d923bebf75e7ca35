package client

import (
	"context"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/lease"
)

// Caller returns the user's name as Kubernetes knows it, or else fallback.
func (c *Client) Caller(ctx context.Context, fallback string) string {
	if c.Kube == nil {
		return fallback
	}
	review, err := c.Kube.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	if err != nil {
		return fallback
	}
	return review.Status.UserInfo.Username
}

// Order returns the history's entry for a command that the user gives now.
func (c *Client) Order(ctx context.Context, command string) lease.Order {
	return lease.Order{At: c.Now().UTC(), Command: command, By: c.Caller(ctx, c.By), Reason: c.Reason}
}
