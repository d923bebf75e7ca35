package drill

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// entries turns each "a 1," into that entry.
func entries(short string) string {
	return regexp.MustCompile(`\w \d,`).ReplaceAllStringFunc(short, func(e string) string {
		number, _ := strconv.Atoi(e[2:3])
		return entry(e[:1], number, time.UnixMilli(5000))
	})
}

// A write that fails can leave either end of its entry, since an entry can lie in two blocks.
func TestATornEntryIsNoWriterAndSpoilsNoOtherEntry(t *testing.T) {
	torn := entry("writer-1", 12, time.UnixMilli(5000))
	want := []turn{{Writer: "a", First: 1, Last: 2, LastAt: 5000}}
	for cut := 1; cut < len(torn)-1; cut++ {
		zeros := strings.Repeat("\x00", cut)
		for _, remains := range []string{torn[:cut], torn[:cut] + zeros, zeros + torn[cut:], torn[:cut] + zeros + torn[cut:]} {
			if got, err := turnsIn(strings.NewReader(entries("a 1,") + remains + entries("a 2,"))); err != nil || !slices.Equal(got, want) {
				t.Errorf("around %q: got %v, %v", remains, got, err)
			}
		}
	}
}

func TestTheLogIsJudged(t *testing.T) {
	for name, c := range map[string]struct {
		log                       string
		cutOffAfter, watchedUntil int
		releasedAt                time.Time
		want                      []StepName
	}{
		"one after the other":              {log: "a 1,a 2,a 3,b 1,b 2,"},
		"a failed write is repeated":       {log: "a 1,a 2,a 2,b 1,b 2,"},
		"the last line is torn":            {log: "a 1,a 2,b 1,b 2,b 1"},
		"a crash has left zeros":           {log: "a 1,a 2,\x00\x00b 1,b 2,"},
		"the old writer writes once more":  {log: "a 1,a 2,b 1,b 2,a 3,", want: []StepName{forceDelete}},
		"both write":                       {log: "a 1,b 1,a 2,b 2,", want: []StepName{forceDelete, readLog}},
		"the end is lost":                  {log: "a 1,b 1,b 2,", want: []StepName{readLog}},
		"the start is lost":                {log: "a 2,b 1,b 2,", want: []StepName{readLog}},
		"the middle is lost":               {log: "a 1,a 2,a 4,b 1,b 2,", want: []StepName{readLog}},
		"the volume is empty":              {want: []StepName{readLog, readLog}},
		"a write was under way":            {log: "a 1,a 2,b 1,b 2,b 3,", cutOffAfter: 2, watchedUntil: 3},
		"the seal held":                    {log: "a 1,a 2,b 1,b 2,", releasedAt: time.UnixMilli(5000)},
		"the seal stopped nothing":         {log: "a 1,a 2,b 1,b 2,", releasedAt: time.UnixMilli(4999), want: []StepName{seal}},
		"the detach lied":                  {log: "a 1,a 2,b 1,b 2,b 3,b 4,", cutOffAfter: 2, watchedUntil: 4, want: []StepName{detach}},
		"it was attached again":            {log: "a 1,a 2,b 1,b 2,b 3,b 4,", cutOffAfter: 2, watchedUntil: 2},
		"and a write had been under way":   {log: "a 1,a 2,b 1,b 2,b 3,b 4,b 5,", cutOffAfter: 2, watchedUntil: 3},
		"and then dropped a write":         {log: "a 1,a 2,b 1,b 2,b 4,b 5,", cutOffAfter: 2, watchedUntil: 2},
		"an attempt was spoiled":           {log: "a 1,a 2,b 1,b 3,b 4,", watchedUntil: 1},
		"the detach lost an earlier write": {log: "a 1,a 2,b 1,b 3,", cutOffAfter: 2, watchedUntil: 2, want: []StepName{readLog}},
		"a detached volume acknowledged":   {log: "a 1,a 2,b 1,b 2,", cutOffAfter: 2, watchedUntil: 4, want: []StepName{readLog}},
	} {
		t.Run(name, func(t *testing.T) {
			turns, err := turnsIn(strings.NewReader(entries(c.log)))
			if err != nil {
				t.Fatal(err)
			}
			var got []StepName
			for _, f := range judgeLog(turns, []*writer{{name: "a", acknowledged: 2, releasedAt: c.releasedAt}, {name: "b", acknowledged: 2, admittedBy: forceDelete, cutOffAfter: c.cutOffAfter, watchedUntil: c.watchedUntil}}) {
				got = append(got, f.step)
			}
			if !slices.Equal(got, c.want) {
				t.Errorf("the faults are in %q, want %q", got, c.want)
			}
		})
	}
}
