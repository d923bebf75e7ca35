package etcd

import (
	"encoding/json"
	"path"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/csi-fence/csi-fence/lease"
)

// keyspace is the key prefix, with its closing slash.
type keyspace string

func (k keyspace) record(name lease.Name) string { return string(k) + "records/" + string(name) }

func (k keyspace) held(journal lease.JournalID, name lease.Name) string {
	return string(k) + "held/" + string(journal) + "/" + string(name)
}

func (k keyspace) span(filter lease.Filter) (from, end string) {
	switch {
	case filter.Name != "":
		from = k.record(filter.Name)
		return from, from + "\x00"
	case filter.Journal != "":
		from = k.held(filter.Journal, "")
	default:
		from = k.record(lease.Name(filter.Kind))
	}
	return from, clientv3.GetPrefixRangeEnd(from)
}

// A revision carries the holder's journal, so that the next write knows which copy to remove.
func joinRevision(modified int64, holder lease.JournalID) lease.Revision {
	return lease.Revision(strconv.FormatInt(modified, 10) + "/" + string(holder))
}

func splitRevision(revision lease.Revision) (int64, lease.JournalID) {
	number, holder, _ := strings.Cut(string(revision), "/")
	modified, _ := strconv.ParseInt(number, 10, 64) // No revision is 0, which is how etcd spells "absent".
	return modified, lease.JournalID(holder)
}

type value struct {
	Holder  string            `json:"holder,omitempty"`
	Journal lease.JournalID   `json:"journal,omitempty"`
	Fields  map[string]string `json:"fields"`
}

func toValue(r lease.Record) (string, error) {
	encoded, err := json.Marshal(value{Holder: r.Holder, Journal: r.Journal, Fields: r.Fields})
	return string(encoded), err
}

func nameOf(pair *mvccpb.KeyValue) lease.Name { return lease.Name(path.Base(string(pair.Key))) }

func toRecord(pair *mvccpb.KeyValue) lease.Record {
	var v value
	if json.Unmarshal(pair.Value, &v) != nil {
		v = value{} // It exists and has no fields, so it decodes as damaged.
	}
	return lease.Record{
		Name: nameOf(pair), Revision: joinRevision(pair.ModRevision, v.Journal), Holder: v.Holder, Journal: v.Journal, Fields: v.Fields,
	}
}
