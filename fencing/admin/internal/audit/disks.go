package audit

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// disk names the storage behind a PV, alike for all PVs that lead to it. Only a share has a server.
type disk struct{ name, server string }

func (d disk) String() string {
	if d.server == "" {
		return d.name
	}
	return "share " + d.server + ":" + d.name
}

func share(server, export string) disk {
	server = strings.TrimSuffix(strings.Trim(strings.ToLower(strings.TrimSpace(server)), "[]"), ".")
	if address, err := netip.ParseAddr(server); err == nil {
		server = address.String()
	}
	return disk{name: path.Clean("/" + export), server: strings.TrimSuffix(server, ".cluster.local")}
}

func lun(iqn string, number int) disk {
	return disk{name: fmt.Sprintf("iSCSI target %s, LUN %d", strings.ToLower(iqn), number)}
}

// diskOf returns the zero value where only a handle, or nothing, tells.
func diskOf(pv *corev1.PersistentVolume) disk {
	sorted := func(names []string) []string { return slices.Sorted(slices.Values(names)) }
	switch source := pv.Spec.PersistentVolumeSource; {
	case objects.DirectoryOf(pv) != "":
		return disk{name: "directory " + path.Clean(objects.DirectoryOf(pv)) + onNodes(pv)}
	case source.NFS != nil:
		return share(source.NFS.Server, source.NFS.Path)
	case source.ISCSI != nil:
		return lun(source.ISCSI.IQN, int(source.ISCSI.Lun))
	case source.FC != nil && len(source.FC.WWIDs) > 0:
		return disk{name: "disk " + source.FC.WWIDs[0]}
	case source.FC != nil && source.FC.Lun != nil:
		return disk{name: fmt.Sprintf("targets %v, LUN %d", sorted(source.FC.TargetWWNs), *source.FC.Lun)}
	case source.CephFS != nil:
		return disk{name: fmt.Sprintf("CephFS path %s at %v", path.Clean("/"+source.CephFS.Path), sorted(source.CephFS.Monitors))}
	case source.RBD != nil:
		return disk{name: fmt.Sprintf("RBD image %s/%s at %v", cmp.Or(source.RBD.RBDPool, "rbd"), source.RBD.RBDImage, sorted(source.RBD.CephMonitors))}
	case source.CSI != nil:
		return diskInAttributes(source.CSI)
	default:
		return disk{}
	}
}

// diskInAttributes is for the drivers that mount what the attributes say, whatever the handle is.
func diskInAttributes(source *corev1.CSIPersistentVolumeSource) disk {
	a := map[string]string{}
	for key, value := range source.VolumeAttributes {
		a[strings.ToLower(key)] = value
	}
	static, smb := strings.EqualFold(a["staticvolume"], "true"), strings.ToLower(strings.ReplaceAll(a["source"], `\`, "/"))
	switch {
	case strings.Contains(a["subdir"], "${"):
		return disk{} // The driver fills it in.
	case a["server"] != "" && a["share"] != "":
		return share(a["server"], a["share"]+"/"+a["subdir"])
	case strings.HasPrefix(smb, "//"):
		server, export, _ := strings.Cut(strings.TrimLeft(smb, "/"), "/")
		return share(server, export+"/"+strings.ToLower(a["subdir"]))
	case a["iqn"] != "":
		number, _ := strconv.Atoi(strings.TrimSpace(a["lun"])) // With none, it is LUN 0.
		return lun(a["iqn"], number)
	case a["clusterid"] != "" && a["rootpath"]+a["subvolumepath"] != "":
		return disk{name: fmt.Sprintf("CephFS path %s of %q in cluster %s", path.Clean("/"+cmp.Or(a["subvolumepath"], a["rootpath"])), a["fsname"], a["clusterid"])}
	case a["clusterid"] != "" && a["pool"] != "" && (static || a["imagename"] != ""):
		return disk{name: fmt.Sprintf("RBD image %s in cluster %s", path.Join(a["pool"], a["radosnamespace"], cmp.Or(a["imagename"], source.VolumeHandle)), a["clusterid"])}
	default:
		return disk{}
	}
}

// affinityValues returns the names in a PV's node affinity. For a directory they are nearly always one node's.
func affinityValues(pv *corev1.PersistentVolume) (values []string) {
	if pv.Spec.NodeAffinity != nil && pv.Spec.NodeAffinity.Required != nil {
		for _, term := range pv.Spec.NodeAffinity.Required.NodeSelectorTerms {
			for _, requirement := range slices.Concat(term.MatchExpressions, term.MatchFields) {
				values = append(values, requirement.Values...)
			}
		}
	}
	slices.Sort(values)
	return values
}

func onNodes(pv *corev1.PersistentVolume) string {
	if nodes := affinityValues(pv); len(nodes) > 0 {
		return " on " + strings.Join(nodes, ", ")
	}
	return ""
}

// auditDisks finds the PVs whose handles do not match their disks one to one.
func auditDisks(f *finding.List, pvs []*corev1.PersistentVolume, concerns func(*corev1.PersistentVolume) bool) {
	ofHandle, handles := map[lease.VolumeKey][]disk{}, map[lease.VolumeKey][]*corev1.PersistentVolume{}
	for _, pv := range pvs {
		if key, d := cluster.KeyOf(pv), diskOf(pv); pv.Spec.CSI != nil {
			if handles[key] = append(handles[key], pv); d != (disk{}) && !slices.ContainsFunc(ofHandle[key], d.mayBe) {
				ofHandle[key] = append(ofHandle[key], d)
			}
		}
	}
	byName := map[string]map[string][]*corev1.PersistentVolume{}
	for _, pv := range pvs {
		key, d := cluster.KeyOf(pv), diskOf(pv)
		switch disks, same := ofHandle[key], handles[key]; {
		case len(disks) > 1 && same[0] == pv && slices.ContainsFunc(same, concerns):
			f.Add(finding.Problem, "same-handle", "%s have the handle %q, and lead to different storage: %s, and %s. "+
				"kubelet and csi-fence treat them as one volume, so their pods wait for each other, and one can get the other's data.", verdict.Some("PV", namesOfPVs(same)), key.ID, disks[0], disks[1]).
				AddStep("Create one of them again, with a handle of its own. Set its reclaim policy to Retain before you delete it.")
		case len(disks) == 1:
			d = disks[0]
		case d == (disk{}) && pv.Spec.CSI != nil:
			d.name = fmt.Sprintf("volume %q of driver %s", key.ID, key.Driver)
		}
		if byName[d.name] == nil {
			byName[d.name] = map[string][]*corev1.PersistentVolume{}
		}
		byName[d.name][d.server] = append(byName[d.name][d.server], pv)
	}
	delete(byName, "")
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		auditServers(f, name, byName[name], concerns)
	}
}

// mostServers bounds the search for two names of one server. An export that so many have is a convention, and no mistake.
const mostServers = 100

func auditServers(f *finding.List, name string, byServer map[string][]*corev1.PersistentVolume, concerns func(*corev1.PersistentVolume) bool) {
	servers := slices.Sorted(maps.Keys(byServer))
	for i, server := range servers {
		d, pvs := disk{name, server}, byServer[server]
		if len(pvs) > 1 && slices.ContainsFunc(pvs, concerns) {
			auditSameDisk(f, d.String(), pvs)
		}
		for _, other := range servers[i+1 : max(i+1, min(len(servers), mostServers))] {
			if both := slices.Concat(pvs, byServer[other]); d.mayBe(disk{name, other}) && slices.ContainsFunc(both, concerns) {
				f.Add(finding.Warning, "same-disk", "%s lead to %s on servers %s and %s. If those are one server, csi-fence cannot keep their writers apart.",
					verdict.Some("PV", namesOfPVs(both)), name, server, other).AddStep("Use the same name for the server in all of them, so that audit can compare them.")
			}
		}
	}
}

// mayBe allows for a server's short name beside its full one, and for its address beside its name.
func (d disk) mayBe(other disk) bool {
	if d.name != other.name || d.server == "" || other.server == "" {
		return d == other
	}
	_, err := netip.ParseAddr(d.server)
	_, otherErr := netip.ParseAddr(other.server)
	return (err == nil) != (otherErr == nil) && d.name != "/" || strings.HasPrefix(d.server+".", other.server+".") || strings.HasPrefix(other.server+".", d.server+".")
}

func namesOfPVs(pvs []*corev1.PersistentVolume) (names []string) {
	for _, pv := range pvs {
		names = append(names, pv.Name)
	}
	return names
}

func auditSameDisk(f *finding.List, disk string, pvs []*corev1.PersistentVolume) {
	names := namesOfPVs(pvs)
	oneHandle, exclusive := true, false
	for _, pv := range pvs {
		first, csi := pvs[0].Spec.CSI, pv.Spec.CSI
		oneHandle = oneHandle && first != nil && csi != nil && csi.Driver == first.Driver && csi.VolumeHandle == first.VolumeHandle
		exclusive = exclusive || slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteOnce) || slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteOncePod)
	}
	severity, outcome := finding.Problem, "csi-fence treats them as different volumes, so it cannot keep their writers apart."
	switch {
	case !exclusive:
		severity, outcome = finding.Warning, "That is sound only if their pods are built to share files."
	case oneHandle:
		outcome = "Enforcing treats them as one volume, so the pods of one wait for those of the other."
	}
	f.Add(severity, "same-disk", "%s lead to the same %s. %s", verdict.Some("PV", names), disk, outcome).
		AddStep("See whose they are. Set the reclaim policy to Retain before you delete one, or the data of both goes with it.", append([]string{"kubectl", "get", "pv"}, names...)...)
}
