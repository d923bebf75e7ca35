package writelog

import (
	"bytes"
	"errors"
	"testing"
)

// history has one entry for each letter, written by the pod of that name.
func history(pods string) Log {
	var log Log
	for i, pod := range pods {
		log = append(log, Entry{Writer: Writer{Pod: string(pod)}, UnixNano: int64(i)})
	}
	return log
}

func TestJudge(t *testing.T) {
	overlapping := history("aabb")
	overlapping[1].UnixNano = 10
	for name, c := range map[string]struct {
		volume, acknowledged Log
		want                 error
	}{
		"accepts a handover":                              {history("aabb"), history("aabb"), nil},
		"accepts a last write that was not acknowledged":  {history("aab"), history("aa"), nil},
		"rejects a run with no writes":                    {nil, nil, ErrEmpty},
		"rejects a late write by the old writer":          {history("aabba"), history("aabb"), ErrTwoWriters},
		"rejects writers that the volume does not show":   {history("a"), history("aba"), ErrTwoWriters},
		"rejects turns that overlap in time":              {overlapping, overlapping, ErrTwoWriters},
		"rejects an acknowledged write that was replaced": {history("abb"), history("aab"), ErrLostWrite},
	} {
		t.Run(name, func(t *testing.T) {
			if got := Judge(c.volume, c.acknowledged); !errors.Is(got, c.want) {
				t.Errorf("got %v, want %v", got, c.want)
			}
		})
	}
}

func TestReadStopsAtUnwrittenSectorAndRejectsDamage(t *testing.T) {
	entry := history("a")[0]
	log, err := Read(bytes.NewReader(append(entry.encode(), make([]byte, 4*entrySize)...)))
	if err != nil || len(log) != 1 || log[0] != entry {
		t.Errorf("got %v, %v; want the one entry", log, err)
	}
	if _, err := Read(bytes.NewReader(bytes.Repeat([]byte("x"), entrySize))); err == nil {
		t.Error("read a damaged entry")
	}
}
