package fencing

import "context"

type replayKey struct{}

// WithReplay returns the context for a Stage that the Gate may send to the driver again, by calling replay at any later time.
// With it a Gate can unstage a volume for another node's turn, while kubelet keeps it staged for pods that wait.
func WithReplay(ctx context.Context, replay Forward) context.Context {
	return context.WithValue(ctx, replayKey{}, replay)
}

// ReplayOf returns what WithReplay has put in ctx, or nil.
func ReplayOf(ctx context.Context) Forward {
	replay, _ := ctx.Value(replayKey{}).(Forward)
	return replay
}
