package lease

import (
	"cmp"
	"time"
)

// ClusterName is the name of the one Cluster record.
const ClusterName Name = "cluster"

// Cluster is the record that every proxy follows. Operators and the controller write it.
type Cluster struct {
	Revision Revision `json:"-"`
	// Mode, where set, overrides every proxy's flag. DriverModes overrides both.
	Mode        Mode            `json:"mode,omitempty"`
	DriverModes map[string]Mode `json:"driverModes,omitempty"`
	Maintenance *Maintenance    `json:"maintenance,omitempty"`
	// Failover is the controller's finding for each driver: what keeps its nodes from promising, or "" for nothing.
	Failover map[string]Obstacle `json:"failover,omitempty"`
	// Detach is its finding on what keeps a driver's volumes from failing over by a detach. It is for people to read.
	Detach map[string]Obstacle `json:"detach,omitempty"`
	// RollCall names the proxies that should send a heartbeat each second, to show the controller that the store takes writes.
	RollCall []Name `json:"rollCall,omitempty"`
	// ConsentRequests are for the witnesses of nodes whose heartbeats are late.
	ConsentRequests []ConsentRequest `json:"consentRequests,omitempty"`
	// Next has, for volumes that writers wait for, the node of the one that came first. Other nodes let it go ahead, for a few seconds.
	Next map[Name]string `json:"next,omitempty"`
	// Edited names held volumes whose annotations have changed, so that their holders read them again.
	Edited []Name `json:"edited,omitempty"`
	// Orders are the last ones that operators gave, oldest first. They are for people to read.
	Orders []Order `json:"orders,omitempty"`
}

// Maintenance is a window in which no node promises and the controller asks for no seal.
// It is open while it is in the record: the controller removes it when For has passed on its own clock.
type Maintenance struct {
	ID    string        `json:"id"`
	Since time.Time     `json:"since"`
	For   time.Duration `json:"for"`
}

// Name returns ClusterName.
func (Cluster) Name() Name { return ClusterName }

// ModeFor returns the override for a driver, or "" if there is none.
func (c Cluster) ModeFor(driver string) Mode { return cmp.Or(c.DriverModes[driver], c.Mode) }

func (c Cluster) outline() Record {
	return Record{Name: ClusterName, Revision: c.Revision, Fields: map[string]string{}}
}
