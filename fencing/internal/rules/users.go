package rules

import (
	"slices"

	"github.com/csi-fence/csi-fence/lease"
)

// mostUsers is how many writers a record names, and how many readers.
const mostUsers = 5

// usersBesides returns the pods whose mounts need the hold, less the one with the writer token.
func (e Entry) usersBesides(writer lease.Pod) *lease.Users {
	all := e.Writers()
	readers := e.podsWith(func(m Mount) bool { return !m.IsStaging() && gates(e.Policy, m) && !hasPod(all, m.Pod) })
	writers := slices.DeleteFunc(all, func(pod lease.Pod) bool { return pod.UID == writer.UID })
	if len(writers)+len(readers) == 0 {
		return nil
	}
	users := lease.Users{Writers: writers[:min(len(writers), mostUsers)], Readers: readers[:min(len(readers), mostUsers)]}
	users.More = len(writers) + len(readers) - len(users.Writers) - len(users.Readers)
	return &users
}

// UsersOf returns every pod that a hold names, writers first.
func UsersOf(hold *lease.Hold) []lease.Pod {
	users := hold.Users()
	return slices.Concat(users.Writers, users.Readers)
}

func sameUsers(a, b *lease.Users) bool {
	x, y := lease.Hold{Others: a}.Users(), lease.Hold{Others: b}.Users()
	return slices.Equal(x.Writers, y.Writers) && slices.Equal(x.Readers, y.Readers) && x.More == y.More
}

// OnNode names a holder: its pods and their node, or the node alone while no pod has the volume mounted.
func OnNode(users lease.Users, node string) string {
	if pods := users.List(func(pod lease.Pod) string { return "pod " + pod.String() }); pods != "" {
		return pods + " on node " + node
	}
	return "node " + node
}
