package kube

import (
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-fence/csi-fence/lease"
)

const (
	prefix       = "csi-fence.io/"
	kindLabel    = prefix + "kind"
	journalLabel = prefix + "journal"
	// heldFinalizer keeps a held volume's Lease through kubectl delete.
	heldFinalizer = prefix + "held"
)

// A revision carries the UID because an update without one would re-create a deleted Lease.
func revisionOf(object *coordinationv1.Lease) lease.Revision {
	return lease.Revision(string(object.UID) + "/" + object.ResourceVersion)
}

func splitRevision(revision lease.Revision) (types.UID, string) {
	uid, resourceVersion, _ := strings.Cut(string(revision), "/")
	return types.UID(uid), resourceVersion
}

func toLease(r lease.Record) *coordinationv1.Lease {
	object := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
		Name:        string(r.Name),
		Labels:      map[string]string{kindLabel: string(r.Name.Kind())},
		Annotations: make(map[string]string, len(r.Fields)),
		// One empty entry stops the server tracking who owns each field, which makes every update cheaper.
		ManagedFields: []metav1.ManagedFieldsEntry{{}},
	}}
	object.UID, object.ResourceVersion = splitRevision(r.Revision)
	for key, value := range r.Fields {
		object.Annotations[prefix+key] = value
	}
	if r.Holder != "" {
		object.Spec.HolderIdentity = &r.Holder
	}
	if r.Journal != "" {
		object.Labels[journalLabel] = string(r.Journal)
		object.Finalizers = []string{heldFinalizer}
	}
	return object
}

func toRecord(object *coordinationv1.Lease) lease.Record {
	r := lease.Record{
		Name:     lease.Name(object.Name),
		Revision: revisionOf(object),
		Journal:  lease.JournalID(object.Labels[journalLabel]),
		Fields:   make(map[string]string, len(object.Annotations)),
	}
	if holder := object.Spec.HolderIdentity; holder != nil {
		r.Holder = *holder
	}
	for key, value := range object.Annotations {
		if field, ours := strings.CutPrefix(key, prefix); ours {
			r.Fields[field] = value
		}
	}
	return r
}

func listOptions(filter lease.Filter) metav1.ListOptions {
	switch {
	case filter.Name != "":
		return metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, string(filter.Name)).String()}
	case filter.Journal != "":
		return metav1.ListOptions{LabelSelector: labels.Set{journalLabel: string(filter.Journal)}.String()}
	default:
		return metav1.ListOptions{LabelSelector: labels.Set{kindLabel: string(filter.Kind)}.String()}
	}
}
