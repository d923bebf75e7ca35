package cli

import (
	"slices"
	"strings"

	"github.com/csi-fence/csi-fence/lease"
)

const (
	kindPod   = "Pod"
	kindClaim = "PersistentVolumeClaim"
)

// shortNames has kubectl's abbreviation of each kind that people put before a slash.
var shortNames = map[string]string{
	kindPod: "po", kindClaim: "pvc", "Deployment": "deploy", "StatefulSet": "sts", "DaemonSet": "ds", "ReplicaSet": "rs",
	"ReplicationController": "rc", "Job": "job", "CronJob": "cj", "PersistentVolume": "pv", "Node": "no", "Service": "svc",
}

// kindIn reads KIND/NAME as kubectl does, and returns no kind for any other text.
func kindIn(text string) (kind, name string) {
	first, name, qualified := strings.Cut(text, "/")
	word, _, _ := strings.Cut(strings.ToLower(first), ".")
	for kind, short := range shortNames {
		if full := strings.ToLower(kind); qualified && slices.Contains([]string{short, full, full + "s"}, word) {
			return kind, name
		}
	}
	return "", text
}

// claimNamed reads a claim as people type it: NAME, pvc/NAME, or NAMESPACE/NAME as messages print it.
func (op *operator) claimNamed(text string) lease.Ref { return op.named(text, kindClaim) }

func (op *operator) named(text, wanted string) lease.Ref {
	kind, _ := kindIn(text)
	switch first, name, qualified := strings.Cut(text, "/"); {
	case !qualified || op.Kube == nil:
		return lease.Ref{Namespace: op.namespace, Name: text}
	case kind == wanted:
		return lease.Ref{Namespace: op.namespace, Name: name}
	default:
		return lease.Ref{Namespace: first, Name: name}
	}
}
