package sim

import (
	"context"
	"errors"
	"time"
)

const (
	quick = 4 * time.Millisecond
	// slowReply is as long as anybody waits for the store, and lateRequest well beyond that.
	slowReply   = 5 * time.Second
	lateRequest = 15 * time.Second
	detention   = 30 * time.Second
)

var errReset = errors.New("connection reset")

// link is one machine's way to the store and the API server.
type link struct {
	w          *world
	name       string
	cut, flaky outage
	// stalled holds up watches while requests are answered.
	stalled outage
	// detain names a record whose next request arrives only after the detention.
	detain string
}

// request carries a call there and back. A call that its sender has given up on may still land.
// land reports whether the reply is the last word before a fault: it is slow, and arrives even through a cut.
func (l *link) request(ctx context.Context, what string, land func() (lastWord bool, err error)) error {
	return l.w.await(ctx, func(reply func(error)) {
		d := l.w.dice(l.name, what)
		there, back := d.upTo(quick), time.Duration(0)
		if l.detain == what {
			l.detain, there = "", detention
		} else if l.flaky.on() {
			switch d.below(10) {
			case 0:
				return
			case 1:
				reply = func(error) {}
			case 2:
				reply(errReset)
				reply, there = func(error) {}, d.upTo(lateRequest)
			case 3:
				there = d.upTo(lateRequest)
			case 4, 5:
				back = d.towards(slowReply)
			}
		}
		l.carry(d, there, func() {
			switch lastWord, err := land(); {
			case lastWord:
				l.w.after(d.towards(patience(ctx)), func() { reply(err) })
			case back > 0 || l.cut.on():
				l.carry(d, back, func() { reply(err) })
			default:
				reply(err)
			}
		})
	})
}

func patience(ctx context.Context) time.Duration {
	deadline, _ := ctx.Deadline()
	return max(time.Until(deadline), quick)
}

// carry delivers a message after a delay. One that meets a cut is dropped, or arrives when the cut heals.
func (l *link) carry(d *dice, delay time.Duration, arrive func()) {
	l.w.after(delay, func() {
		if !l.cut.on() {
			arrive()
		} else if d.oneIn(2) {
			l.cut.whenOver(func() { l.w.after(d.upTo(time.Second), arrive) })
		}
	})
}

// call is a request that can set off no ambush.
func (l *link) call(ctx context.Context, what string, land func() error) error {
	return l.request(ctx, what, func() (bool, error) { return false, land() })
}
