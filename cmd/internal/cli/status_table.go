package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
)

func claimTable(namespaces, wide bool) *table[admin.Claim] {
	type col = column[admin.Claim]
	held := func(text func(admin.Claim) string) func(admin.Claim) string {
		return func(c admin.Claim) string {
			if c.Holder == nil {
				return ""
			}
			return text(c)
		}
	}
	return newTable(
		col{title: "NAMESPACE", hidden: !namespaces, text: func(c admin.Claim) string { return c.Namespace }},
		col{title: "CLAIM", text: func(c admin.Claim) string { return cmp.Or(c.Name, c.PV, c.VolumeID) }},
		col{title: "VERDICT", text: func(c admin.Claim) string { return string(c.Verdict) }, colour: verdictColour},
		col{title: "HOLDER", text: held(func(c admin.Claim) string {
			return usersText(c.Holder.Users(), func(pod lease.Pod) string { return podName(c, pod) })
		})},
		col{title: "NODE", text: held(func(c admin.Claim) string { return c.Holder.Node })},
		col{title: "TOKEN", text: held(func(c admin.Claim) string { return c.Holder.Token.String() })},
		col{title: "AGE", text: held(func(c admin.Claim) string { return age(c.Holder.Since) })},
		col{title: "FAILOVER", text: failoverText},
		col{title: "SCOPE", hidden: !wide, text: func(c admin.Claim) string { return string(c.Policy.Scope) }},
		col{title: "DRIVER", hidden: !wide, text: func(c admin.Claim) string { return c.Driver }},
		col{title: "PV", hidden: !wide, text: func(c admin.Claim) string { return c.PV }},
		col{title: "LAST-RELEASE", hidden: !wide, text: func(c admin.Claim) string { return releaseText(c.LastRelease) }},
		col{title: "DETAIL", text: func(c admin.Claim) string { return strings.Join(claimDetails(c, wide), "; ") }},
	)
}

func verdictColour(c admin.Claim) colour {
	switch c.Verdict {
	case admin.Protected:
		return green
	case admin.Unprotected:
		return red
	default:
		return yellow
	}
}

func podName(c admin.Claim, pod lease.Pod) string {
	if pod.Name != "" && pod.Namespace == c.Namespace {
		return pod.Name
	}
	return pod.String()
}

// usersText lists a holder's pods. A node also holds a volume that is only staged.
func usersText(users lease.Users, name func(lease.Pod) string) string {
	return cmp.Or(users.List(name), "(the node)")
}

func failoverText(c admin.Claim) string {
	if c.Verdict == admin.Unprotected && c.Holder == nil {
		return ""
	}
	return string(c.Policy.Failover)
}

func releaseText(r *lease.Release) string {
	if r == nil {
		return ""
	}
	return fmt.Sprintf("%s ago from %s (%s)", age(r.At), r.Node, r.Evidence)
}

func claimDetails(c admin.Claim, wide bool) []string {
	var details []string
	add := func(format string, args ...any) { details = append(details, fmt.Sprintf(format, args...)) }
	if c.Why != "" {
		add("%s", c.Why)
	}
	if c.Holder != nil {
		details = append(details, holderDetails(c)...)
	}
	for _, note := range slices.DeleteFunc(slices.Clone(c.Notes), func(n admin.Note) bool { return n.Kind == lease.NoteWaiting }) {
		add("%s", noteText(c, note))
	}
	switch waiters := c.NotesOf(lease.NoteWaiting); len(waiters) {
	case 0:
	case 1:
		add("%s", noteText(c, waiters[0]))
	default:
		add("%s, and %d more", noteText(c, waiters[0]), len(waiters)-1)
	}
	if c.Policy.WhyManual != "" {
		add("not auto: %s", c.Policy.WhyManual)
	}
	if c.Pending != nil {
		add("pending: scope %s, failover %s, once %s", c.Pending.Scope, c.Pending.Failover, cmp.Or(c.PendingUntil, "it is unmounted"))
	}
	if c.Ignored != "" {
		add("%s", c.Ignored)
	}
	// An ordinary release is news only while the volume is still free.
	if r := c.LastRelease; r != nil && !wide && (c.Holder == nil || r.Evidence != lease.EvidenceUnmounted) {
		add("released %s", releaseText(r))
	}
	return details
}

func holderDetails(c admin.Claim) (details []string) {
	h := c.Holder
	switch {
	case h.Replaced:
		details = append(details, "held by an earlier proxy of "+h.Node)
	case h.Proxy != admin.Live:
		details = append(details, fmt.Sprintf("the proxy on %s is %s", h.Node, h.Proxy))
	}
	switch {
	case h.Stays != "":
		details = append(details, "not moved: "+c.WhyItStays())
	case h.Detaching():
		details = append(details, "being detached from "+h.Node)
	case h.Seal != nil:
		details = append(details, fmt.Sprintf("asked to seal (%s)", h.Seal.Evidence))
	case h.SealDeclined != "":
		details = append(details, "declined to seal: "+h.SealDeclined.String())
	}
	return details
}

func noteText(c admin.Claim, note admin.Note) string {
	who := cmp.Or(podName(c, note.Pod), "a pod") + " on " + note.Node
	switch note.Kind {
	case lease.NoteWaiting:
		return fmt.Sprintf("%s waiting for %s", who, age(note.Since))
	case lease.NoteTwoWriters:
		return fmt.Sprintf("%s writing without the token for %s", who, age(note.Since))
	default:
		text := fmt.Sprintf("%s since %s ago on %s", note.Kind, age(note.Since), note.Node)
		if note.Detail != "" {
			text += " (" + note.Detail + ")"
		}
		return text
	}
}

func nodeTable() *table[admin.Proxy] {
	type col = column[admin.Proxy]
	return newTable(
		col{title: "NODE", text: func(p admin.Proxy) string { return p.Node }},
		col{title: "DRIVER", text: func(p admin.Proxy) string { return p.Driver }},
		col{title: "WRAPPED", text: func(p admin.Proxy) string { return yesNo(p.Wrapped) }, colour: proxyColour},
		col{title: "VERSION", text: func(p admin.Proxy) string { return p.Version }},
		col{title: "MODE", text: func(p admin.Proxy) string { return string(p.Mode) }},
		col{title: "HEARTBEAT", text: heartbeatText},
		col{title: "WATCHDOG", text: watchdogText},
		col{title: "HELD", text: func(p admin.Proxy) string { return strconv.Itoa(p.Held) }},
		col{title: "DETAIL", text: proxyDetails},
	)
}

func yesNo(yes bool) string {
	if yes {
		return "yes"
	}
	return "no"
}

func proxyColour(p admin.Proxy) colour {
	if p.State == admin.Live {
		return green
	}
	return red
}

func heartbeatText(p admin.Proxy) string {
	if p.State == admin.Absent {
		return ""
	}
	return age(p.Heartbeat) + " ago"
}

func watchdogText(p admin.Proxy) string {
	switch {
	case p.State == admin.Absent:
		return ""
	case p.Promising:
		return "armed"
	default:
		return yesNo(p.Watchdog)
	}
}

func proxyDetails(p admin.Proxy) string {
	var details []string
	if p.State == admin.Silent || p.State == admin.Stopped {
		details = append(details, "the proxy is "+string(p.State))
	}
	if p.ModeOverridden {
		details = append(details, "the mode is an override, set by csi-fence mode")
	}
	if p.Fenced {
		details = append(details, "its promise ran out")
	}
	if p.Witnesses != "" {
		details = append(details, "witnesses: "+strings.ReplaceAll(p.Witnesses, ",", ", "))
	} else if p.Unwitnessed {
		details = append(details, "no witnesses")
	}
	if p.Lost > 0 {
		details = append(details, "tainted until it has cleaned up after "+counted(p.Lost, "lost volume"))
	}
	if p.Releasing != "" {
		details = append(details, "releasing a volume ("+p.Releasing+")")
	}
	if p.Windows {
		details = append(details, "csi-fence does not run on Windows")
	}
	if p.Watchdog && p.NoPromise != "" && p.State == admin.Live {
		details = append(details, "no promise: "+p.NoPromise.String())
	}
	return strings.Join(details, "; ")
}
