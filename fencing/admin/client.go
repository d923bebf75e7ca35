// Package admin answers an operator's questions as data, and carries out their orders.
//
// What cannot be read is an error or an unknown verdict, never an empty answer.
// Heartbeat ages for display compare two clocks; no decision does.
package admin

import (
	"time"

	"k8s.io/client-go/kubernetes"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/lease"
)

// Client is a store and, where there is one, the cluster that it serves.
type Client struct {
	Store lease.Store
	// Kube is nil for an etcd store that is used without Kubernetes.
	Kube kubernetes.Interface
	// Now is the clock for ages and timestamps. Waiting is always timed by the machine's own.
	Now func() time.Time
	// Progress is told what a long call is waiting for.
	Progress func(string)
	// Namespace is the controller's. Without it, telling whether one runs takes the right to list Leases in all namespaces.
	Namespace string
	// By and Reason go into the history with each change of mode or maintenance. By is used where Kubernetes does not say who the caller is.
	By, Reason string
}

// shared returns c as the type that the internal packages take. Each command is carried out by one of them.
// This package declares the public types itself, and converts, so that its documentation and its compatibility check cover every field.
func (c *Client) shared() *client.Client { return (*client.Client)(c) }
