package agent

import "sync"

// entryLock is a mutex whose holder can be overtaken while it waits for the disk.
// The heartbeat visits every volume, and one slow sync must not cost the node its promise.
type entryLock struct{ turn, state sync.Mutex }

func (l *entryLock) Lock() {
	l.turn.Lock()
	l.state.Lock()
}

func (l *entryLock) Unlock() {
	l.state.Unlock()
	l.turn.Unlock()
}

// standAside is for the holder. slow must touch nothing that the lock guards.
func (l *entryLock) standAside(slow func() error) error {
	l.state.Unlock()
	defer l.state.Lock()
	return slow()
}

// overtake runs quick, which may read anything, and change only what is never journaled.
func (l *entryLock) overtake(quick func()) {
	l.state.Lock()
	defer l.state.Unlock()
	quick()
}
