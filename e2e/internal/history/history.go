// Package history judges what a chaos run recorded, and draws it.
package history

import (
	"errors"
	"fmt"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
	"github.com/csi-fence/csi-fence/lease"
)

const checkTimeout = time.Minute

// The verdicts of Judge.
var (
	ErrNotExclusive = errors.New("no order of the grants lets each write come from the one holder")
	ErrLostRows     = errors.New("acknowledged rows are lost")
	ErrTooQuiet     = errors.New("the run shows too little")
	ErrUndecided    = errors.New("the checker ran out of time")
)

// Change is a grant or a release. It took effect at some moment from when it was decided until it was seen.
type Change struct {
	Writer        lease.PodUID
	Token         lease.Token
	Decided, Seen time.Time
}

// Volume is the history of one volume.
type Volume struct {
	Name             string
	Grants, Releases []Change
	// Turns are who really wrote, as the storage acknowledged it.
	Turns []writelog.Turn
	// Rows counts the rows that were acknowledged, and Lost those of them that are missing at the end.
	Rows, Lost int
}

// Fault is something that was done to the cluster.
type Fault struct {
	What        string
	From, Until time.Time
}

// Observe adds what is new in a record.
func (v *Volume) Observe(record lease.Volume, now time.Time) {
	add := func(changes *[]Change, change Change) {
		if n := len(*changes); change.Writer != "" && (n == 0 || (*changes)[n-1].Token != change.Token) {
			*changes = append(*changes, change)
		}
	}
	if release := record.LastRelease; release != nil {
		add(&v.Releases, Change{Writer: release.Writer.UID, Token: release.Token, Decided: release.At, Seen: now})
	}
	if hold := record.Hold; hold != nil {
		add(&v.Grants, Change{Writer: hold.Writer.UID, Token: record.Token, Decided: hold.Since, Seen: now})
	}
}

// GrantEveryMount stands in for the records of an unfenced volume, where each pod that starts is let in.
func (v *Volume) GrantEveryMount() {
	started := map[string]bool{}
	for _, turn := range v.Turns {
		if !started[turn.UID] {
			started[turn.UID] = true
			v.Grants = append(v.Grants, Change{Writer: lease.PodUID(turn.UID), Token: lease.Token(len(started)), Decided: turn.First, Seen: turn.First})
		}
	}
}

// Handovers counts the writers after the first.
func (v *Volume) Handovers() int {
	writers := map[writelog.Writer]bool{}
	for _, turn := range v.Turns {
		writers[turn.Writer] = true
	}
	return max(0, len(writers)-1)
}

// Judge returns nil only for a history that is exclusive, has lost nothing, and was busy enough to show it.
func (v *Volume) Judge(leastHandovers int) error {
	var verdicts []error
	switch porcupine.CheckOperationsTimeout(exclusive, v.operations(), checkTimeout) {
	case porcupine.Illegal:
		verdicts = append(verdicts, ErrNotExclusive)
	case porcupine.Unknown:
		verdicts = append(verdicts, ErrUndecided)
	case porcupine.Ok:
	}
	if v.Lost > 0 {
		verdicts = append(verdicts, fmt.Errorf("%w: %d of %d", ErrLostRows, v.Lost, v.Rows))
	}
	if v.Handovers() < leastHandovers || v.Rows == 0 {
		verdicts = append(verdicts, fmt.Errorf("%w: %d handovers of the %d needed, and %d rows", ErrTooQuiet, v.Handovers(), leastHandovers, v.Rows))
	}
	return errors.Join(verdicts...)
}

type verb int

const (
	grant verb = iota
	release
	write
)

type holder struct {
	writer lease.PodUID
	token  lease.Token
}

type operation struct {
	verb
	holder
}

// exclusive is the specification. A grant ends the token before it: a watch that broke may have missed the release.
var exclusive = porcupine.Model{
	Init: func() any { return holder{} },
	Step: func(state, input, _ any) (bool, any) {
		current, op := state.(holder), input.(operation)
		switch op.verb {
		case grant:
			return op.token > current.token, op.holder
		case release:
			return op.token >= current.token, holder{token: op.token}
		default:
			return op.writer == current.writer, current
		}
	},
}

func (v *Volume) operations() []porcupine.Operation {
	var operations []porcupine.Operation
	add := func(verb verb, c Change) {
		operations = append(operations, porcupine.Operation{
			Input: operation{verb, holder{c.Writer, c.Token}}, Call: c.Decided.UnixNano(), Return: c.Seen.UnixNano(),
		})
	}
	for _, c := range v.Grants {
		add(grant, c)
	}
	for _, c := range v.Releases {
		add(release, c)
	}
	for _, turn := range v.Turns {
		for _, at := range []time.Time{turn.First, turn.Last} {
			add(write, Change{Writer: lease.PodUID(turn.UID), Decided: at, Seen: at})
		}
	}
	return operations
}
