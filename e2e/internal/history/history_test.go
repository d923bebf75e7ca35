package history

import (
	"encoding/xml"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
)

func at(second int64) time.Time { return time.Unix(second, 0) }

func turn(pod string, first, last int64) writelog.Turn {
	return writelog.Turn{Writer: writelog.Writer{UID: pod}, First: at(first), Last: at(last)}
}

func goodHandover() Volume {
	return Volume{
		Grants:   []Change{{"a", 1, at(0), at(2)}, {"b", 2, at(11), at(13)}},
		Releases: []Change{{"a", 1, at(10), at(13)}},
		Turns:    []writelog.Turn{turn("a", 1, 9), turn("b", 12, 20)},
		Rows:     100,
	}
}

func TestTheCheckerRejectsWhatItMust(t *testing.T) {
	for name, c := range map[string]struct {
		spoil func(*Volume)
		want  error
	}{
		"nothing":                       {func(*Volume) {}, nil},
		"the old writer comes back":     {func(v *Volume) { v.Turns = append(v.Turns, turn("a", 21, 22)) }, ErrNotExclusive},
		"a write after its release":     {func(v *Volume) { v.Releases[0] = Change{"a", 1, at(5), at(6)} }, ErrNotExclusive},
		"a write before its grant":      {func(v *Volume) { v.Turns[1].First = at(10) }, ErrNotExclusive},
		"a writer with no grant":        {func(v *Volume) { v.Grants = v.Grants[:1] }, ErrNotExclusive},
		"a token that does not grow":    {func(v *Volume) { v.Grants[1].Token = 1 }, ErrNotExclusive},
		"a lost row":                    {func(v *Volume) { v.Lost = 1 }, ErrLostRows},
		"a run with too few handovers":  {func(v *Volume) { v.Turns = v.Turns[:1] }, ErrTooQuiet},
		"a run with no rows":            {func(v *Volume) { v.Rows = 0 }, ErrTooQuiet},
		"unfenced pods that interleave": {func(v *Volume) { *v = Volume{Turns: append(v.Turns, turn("a", 21, 22))}; v.GrantEveryMount() }, ErrNotExclusive},
	} {
		v := goodHandover()
		c.spoil(&v)
		if err := v.Judge(1); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func TestTheTimelineMarksOverlapsAndNothingElse(t *testing.T) {
	a, b := writelog.Writer{UID: "a", Node: "n1"}, writelog.Writer{UID: "b", Node: "n1"}
	draw := func(writers ...writelog.Writer) string {
		var log writelog.Log
		for i, w := range writers {
			log = append(log, writelog.Entry{Writer: w, UnixNano: int64(i) * int64(100*time.Millisecond)})
		}
		return Timeline(at(0), at(1), []string{"n1"}, []Fault{{What: "<fault>"}}, []Panel{{Title: "a & b", Spans: SpansOf(log)}})
	}
	overlapping := draw(a, b, a, b)
	if err := xml.Unmarshal([]byte(overlapping), new(struct{})); err != nil {
		t.Error(err)
	}
	if !strings.Contains(overlapping, alarmColour) || strings.Contains(draw(a, a, b, b), alarmColour) {
		t.Error("the alarm is in the wrong picture")
	}
}
