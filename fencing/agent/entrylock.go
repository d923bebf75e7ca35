package agent

import "sync"

// entryLock is a mutex whose holder can let readers in while it waits for the disk.
// The heartbeat reads every volume, and one slow sync must not cost the node its promise.
type entryLock struct{ turn, state sync.Mutex }

func (l *entryLock) Lock() {
	l.turn.Lock()
	l.state.Lock()
}

func (l *entryLock) Unlock() {
	l.state.Unlock()
	l.turn.Unlock()
}

// openToReaders is for the holder. slow must change nothing that the lock guards.
func (l *entryLock) openToReaders(slow func() error) error {
	l.state.Unlock()
	defer l.state.Lock()
	return slow()
}

// read runs look, which must change nothing either.
func (l *entryLock) read(look func()) {
	l.state.Lock()
	defer l.state.Unlock()
	look()
}
