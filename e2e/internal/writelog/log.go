// Package writelog writes a log to a volume, and judges it afterwards.
package writelog

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"
)

// One entry fills one sector, so that none is ever torn.
const entrySize = 512

// Writer is one pod.
type Writer struct {
	Pod, UID, Node string
}

func (w Writer) String() string { return fmt.Sprintf("%s (%.8s) on %s", w.Pod, w.UID, w.Node) }

// Entry is one write.
type Entry struct {
	Writer
	// UnixNano is comparable between nodes, because they share a kernel.
	UnixNano int64
}

// Time returns when the write began.
func (e Entry) Time() time.Time { return time.Unix(0, e.UnixNano) }

func (e Entry) encode() []byte {
	line, _ := json.Marshal(e) // strings and a number
	return fmt.Appendf(nil, "%-*s\n", entrySize-1, line)
}

// Log is entries in the order of their place on the volume.
type Log []Entry

// Read reads up to the end, or to the first sector that was never written.
func Read(r io.Reader) (Log, error) {
	var log Log
	sector, unwritten := make([]byte, entrySize), make([]byte, entrySize)
	for {
		if _, err := io.ReadFull(r, sector); errors.Is(err, io.EOF) {
			return log, nil
		} else if err != nil {
			return log, err
		}
		if bytes.Equal(sector, unwritten) {
			return log, nil
		}
		var entry Entry
		if err := json.Unmarshal(sector, &entry); err != nil {
			return log, fmt.Errorf("entry %d is damaged: %w", len(log), err)
		}
		log = append(log, entry)
	}
}

// Count returns how many entries a file has. One that does not exist has none.
func Count(path string) int {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return int(info.Size() / entrySize)
}

// ReadFrom reads a file's entries, less the first few.
func ReadFrom(path string, skip int) (Log, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if _, err := file.Seek(int64(skip)*entrySize, io.SeekStart); err != nil {
		return nil, err
	}
	return Read(bufio.NewReaderSize(file, 1<<16))
}

// Turn is a run of entries by one writer.
type Turn struct {
	Writer
	First, Last time.Time
	Writes      int
	// LongestPause is the longest time between two of its writes.
	LongestPause time.Duration
}

func (t Turn) String() string {
	const layout = "15:04:05.000"
	return fmt.Sprintf("%s: %d writes, %s to %s", t.Writer, t.Writes, t.First.Format(layout), t.Last.Format(layout))
}

// Turns returns who wrote, in order.
func (l Log) Turns() []Turn {
	var turns []Turn
	for _, entry := range l {
		if len(turns) == 0 || turns[len(turns)-1].Writer != entry.Writer {
			turns = append(turns, Turn{Writer: entry.Writer, First: entry.Time(), Last: entry.Time()})
		}
		turn := &turns[len(turns)-1]
		turn.LongestPause = max(turn.LongestPause, entry.Time().Sub(turn.Last))
		turn.Last = entry.Time()
		turn.Writes++
	}
	return turns
}

// The verdicts of Judge.
var (
	ErrEmpty      = errors.New("nothing was written")
	ErrTwoWriters = errors.New("two writers")
	ErrLostWrite  = errors.New("an acknowledged write is not on the volume")
)

// Judge checks that each writer's last write came before the next one's first, and that the volume has every acknowledged one.
func Judge(volume, acknowledged Log) error {
	if len(acknowledged) == 0 {
		return ErrEmpty
	}
	return errors.Join(oneAtATime(volume), oneAtATime(acknowledged), kept(volume, acknowledged))
}

func oneAtATime(log Log) error {
	finished := map[Writer]bool{}
	turns := log.Turns()
	for i := 1; i < len(turns); i++ {
		before, turn := turns[i-1], turns[i]
		if finished[turn.Writer] || turn.First.Before(before.Last) {
			return fmt.Errorf("%w: %s; then %s", ErrTwoWriters, before, turn)
		}
		finished[before.Writer] = true
	}
	return nil
}

func kept(volume, acknowledged Log) error {
	if lost := Lost(volume, acknowledged); len(lost) > 0 {
		return fmt.Errorf("%w: %d in all, the first by %s at %s", ErrLostWrite, len(lost), lost[0].Writer, lost[0].Time().Format(time.StampMilli))
	}
	return nil
}

// Lost returns the acknowledged writes that the volume lacks.
func Lost(volume, acknowledged Log) Log {
	stored := map[Entry]bool{}
	for _, entry := range volume {
		stored[entry] = true
	}
	return slices.DeleteFunc(slices.Clone(acknowledged), func(entry Entry) bool { return stored[entry] })
}
