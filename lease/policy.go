package lease

import (
	"fmt"
	"slices"
	"strings"
)

// Scope is who may write a volume at one time.
type Scope string

// The scopes.
const (
	ScopePod  Scope = "pod"
	ScopeNode Scope = "node"
	ScopeOff  Scope = "off"
)

// Failover is whether a volume leaves an unreachable node by itself.
type Failover string

// The failover policies.
const (
	FailoverManual Failover = "manual"
	FailoverAuto   Failover = "auto"
	// FailoverDetach is for storage that cuts a node off when the driver detaches the volume from it.
	FailoverDetach Failover = "detach"
)

// Mode is whether a proxy acts on its decisions or only reports them.
type Mode string

// The modes.
const (
	ModeEnforce Mode = "enforce"
	ModeObserve Mode = "observe"
)

// Policy is how one volume is fenced. While the volume is held, only its holder changes it.
type Policy struct {
	Scope    Scope    `json:"scope"`
	Failover Failover `json:"failover"`
	// Shared marks a volume that many nodes may mount. Only its writable publishes need the hold.
	Shared bool `json:"shared,omitempty"`
	// WhyManual is set where auto or detach was asked for and this volume cannot have it.
	WhyManual Obstacle `json:"whyManual,omitempty"`
}

// ParseScope reads a scope as a person would type it.
func ParseScope(text string) (Scope, error) { return parse(text, ScopePod, ScopeNode, ScopeOff) }

// ParseFailover reads a failover policy as a person would type it.
func ParseFailover(text string) (Failover, error) {
	return parse(text, FailoverManual, FailoverAuto, FailoverDetach)
}

// ParseMode reads a mode as a person would type it.
func ParseMode(text string) (Mode, error) { return parse(text, ModeEnforce, ModeObserve) }

func parse[T ~string](text string, known ...T) (T, error) {
	value := T(strings.ToLower(strings.TrimSpace(text)))
	if !slices.Contains(known, value) {
		return "", fmt.Errorf("%.64q is not one of %v", text, known)
	}
	return value, nil
}
