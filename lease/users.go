package lease

import (
	"fmt"
	"slices"
	"strings"
)

// Users names pods that have a volume mounted. It is for people, and for choosing who goes next. No release rests on it.
type Users struct {
	Writers []Pod `json:"writers,omitempty"`
	Readers []Pod `json:"readers,omitempty"`
	// More counts those that are left out, to keep the record small.
	More int `json:"more,omitempty"`
}

// Users returns the pod with the writer token and the others together.
func (h Hold) Users() (users Users) {
	if h.Others != nil {
		users = *h.Others
	}
	if h.Writer.UID != "" {
		users.Writers = slices.Concat([]Pod{h.Writer}, users.Writers)
	}
	return users
}

// List returns the pods for a message, each as name gives it. It is empty if there are none.
func (u Users) List(name func(Pod) string) string {
	var names []string
	for _, pod := range u.Writers {
		names = append(names, name(pod))
	}
	for _, pod := range u.Readers {
		names = append(names, name(pod)+" (read-only)")
	}
	if u.More > 0 {
		names = append(names, fmt.Sprintf("%d more", u.More))
	}
	return strings.Join(names, ", ")
}
