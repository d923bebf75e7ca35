package drill

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"regexp"
	"slices"
	"time"
)

// A turn is entries that follow each other in the volume's log, from one writer and with no number missing.
type turn struct {
	Writer string `json:"writer"`
	First  int    `json:"first"`
	Last   int    `json:"last"`
	// LastAt is when the last write began, in milliseconds by its node's clock.
	LastAt int64 `json:"lastAt"`
}

// mostTurns keeps the reader's answer short. A log with more has failed long before.
const mostTurns = 40

// An entry has brackets because a failed write can leave either end of it, and that part must not look like an entry.
func entry(writer string, number int, now time.Time) string {
	return fmt.Sprintf("[%s %d %d]\n", writer, number, now.UnixMilli())
}

var wholeEntry = regexp.MustCompile(`\[[\w-]+ \d+ \d+\]\n`)

// turnsIn skips a torn entry. If it was an acknowledged entry, its number is then missing.
func turnsIn(log io.Reader) (turns []turn, err error) {
	for lines := bufio.NewReader(log); len(turns) < mostTurns; {
		line, err := lines.ReadString('\n')
		if err == io.EOF {
			break
		} else if err != nil {
			return nil, err
		}
		var t turn
		if _, err := fmt.Sscanf(wholeEntry.FindString(line), "[%32s %d %d]", &t.Writer, &t.First, &t.LastAt); err != nil {
			continue
		}
		// A writer repeats an entry whose write failed.
		if last := len(turns) - 1; last >= 0 && turns[last].Writer == t.Writer && (t.First == turns[last].Last || t.First == turns[last].Last+1) {
			turns[last].Last, turns[last].LastAt = t.First, t.LastAt
			continue
		}
		t.Last = t.First
		turns = append(turns, t)
	}
	return turns, nil
}

// A writer is one pod of the drill, with what is known of it from outside the volume.
type writer struct {
	name, pod, node string
	// admittedBy is the step that let it start, or that should have kept it out.
	admittedBy StepName
	// acknowledged is the last entry that it reported as synced.
	acknowledged int
	// cutOffAfter is the last entry that it had reported when its volume had been detached. Zero means no detach that lasted.
	cutOffAfter int
	// watchedUntil is the last entry that it reported before its volume can have been attached again.
	// Later ones prove nothing: they may reach the volume, and a filesystem that has lost its disk may also drop them.
	watchedUntil int
	// releasedAt is when its node released the volume after a seal, by that node's clock.
	releasedAt time.Time
}

// A fault is something on the volume that must not be there, or is missing from it.
type fault struct {
	step StepName
	what string
}

// judgeLog requires that each writer wrote in one piece, and that all that it was promised is there.
func judgeLog(turns []turn, writers []*writer) (faults []fault) {
	for _, w := range writers {
		own := func(t turn) bool { return t.Writer == w.name }
		first := slices.IndexFunc(turns, own)
		if first < 0 {
			if w.acknowledged > 0 {
				faults = append(faults, fault{readLog, fmt.Sprintf("all %d acknowledged writes of %s are lost", w.acknowledged, w.name)})
			}
			continue
		}
		switch t, again := turns[first], slices.IndexFunc(turns[first+1:], own); {
		case again > 0:
			step, intruder := readLog, turns[first+1].Writer
			if i := slices.IndexFunc(writers, func(w *writer) bool { return w.name == intruder }); i > slices.Index(writers, w) {
				step = writers[i].admittedBy
			}
			faults = append(faults, fault{step, fmt.Sprintf("the volume shows that %s wrote between two writes of %s", intruder, w.name)})
		case again == 0 && w.watchedUntil == 0 || t.First != 1 || t.Last < cmp.Or(w.watchedUntil, w.acknowledged):
			faults = append(faults, fault{readLog, fmt.Sprintf("acknowledged writes of %s are lost", w.name)})
		case !w.releasedAt.IsZero() && t.LastAt > w.releasedAt.UnixMilli():
			faults = append(faults, fault{seal, w.name + " wrote after its node had sealed and released the volume"})
		case w.cutOffAfter > 0 && w.watchedUntil > w.cutOffAfter+1: // One write may have been under way.
			faults = append(faults, fault{detach, fmt.Sprintf("%d writes reached the volume after the driver had reported it as detached", w.watchedUntil-w.cutOffAfter)})
		}
	}
	return faults
}
