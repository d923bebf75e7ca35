package drill

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

const (
	mountPath  = "/volume"
	logFile    = "csi-fence-drill.log"
	writeEvery = 100 * time.Millisecond
	// linger is how long a writer goes on after SIGTERM, as a database does in shutting down. The next one must wait for that too.
	linger = 3 * time.Second
	// progressFormat starts each line of a writer's output.
	progressFormat = "synced %d"
)

// Write is the program of a writer's pod. It appends numbered entries to the log, and reports each once it is synced.
func Write(ctx context.Context, name string, out io.Writer) error {
	log, err := os.OpenFile(filepath.Join(mountPath, logFile), os.O_WRONLY|os.O_APPEND|os.O_CREATE|os.O_SYNC, 0o666)
	if err != nil {
		return err
	}
	defer log.Close()
	done := make(chan struct{})
	context.AfterFunc(ctx, func() { time.AfterFunc(linger, func() { close(done) }) })
	for synced := 0; ; {
		if _, err := log.WriteString(entry(name, synced+1, time.Now())); err == nil {
			synced++
			fmt.Fprintf(out, progressFormat+"\n", synced)
		} else if synced == 0 {
			return err
		} else {
			// Storage that was cut off may come back, so it keeps trying.
			fmt.Fprintf(out, progressFormat+" and then: %v\n", synced, err)
		}
		select {
		case <-done:
			return nil
		case <-time.After(writeEvery):
		}
	}
}

// Read is the program of the last pod. It prints the log's turns on one line.
func Read(out io.Writer) error {
	var turns []turn
	log, err := os.Open(filepath.Join(mountPath, logFile))
	if err == nil {
		defer log.Close()
		turns, err = turnsIn(log)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return json.NewEncoder(out).Encode(turns)
}
