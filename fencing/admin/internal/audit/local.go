package audit

import (
	"path"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/deploy/manifest"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/shell"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
)

func retainCommand(pv *corev1.PersistentVolume) []string {
	return []string{"kubectl", "patch", "pv", pv.Name, "-p", `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`}
}

// adviseLocalDriver gives the steps from a hostPath or local PV to one of the local driver, and then the way back.
func (c *auditedClaim) adviseLocalDriver(f *finding.List, found *finding.Finding, data dataPlace) {
	noteNode := func(node string) []string {
		return []string{"kubectl", "annotate", "pv", c.pv.Name, "--overwrite", dataNodeAnnotation + "=" + node}
	}
	if c.pv.Spec.NodeAffinity == nil && data.mustKnow {
		found.AddStep("No pod shows which node has the data. Start its workload, or name that node, and then run audit again for the steps:", noteNode("NODE")...)
		return
	}
	directory, saved := path.Clean(objects.DirectoryOf(c.pv)), "before-"+path.Base(c.pv.Name)+".yaml"
	save := finding.Step{Text: "Save the present PV and claim, for the way back. Keep this output too: audit cannot print it once they are deleted.", Manifest: c.manifests(c.presentPV())}
	if file, err := shell.Line(saved); err == nil {
		save.Command = "cat > " + file
	}
	found.Next = append(found.Next, save)
	if c.pv.Spec.NodeAffinity == nil && data.fleeting && len(data.nodes) == 1 {
		found.AddStep("Note which node has the data, while a pod still shows it:", noteNode(data.nodes[0])...)
	}
	found.AddStep("Set localDriver.enabled in the chart, and localDriver.root to a directory above " + directory + ".")
	found.AddStep("Keep the data when the claim goes:", retainCommand(c.pv)...)

	pv := c.localPV(directory, data.nodes)
	text := "Create them again. If the directory is a disk of its own, add requireMountpoint: \"true\" beside its path."
	switch {
	case len(data.nodes) > 1 && pv.Spec.NodeAffinity == nil:
		text += " Its pods are on " + verdict.Some("node", data.nodes) + ": unless that is one shared directory, each has other data, so add a nodeAffinity for the one to keep."
	case pv.Spec.NodeAffinity == nil:
		text += " In a cluster of several nodes, add a nodeAffinity for the one that has the data."
	}
	c.adviseReplacing(found, finding.Step{Text: text, Command: "kubectl create -f -", Manifest: c.manifests(pv)})

	restore := finding.Step{Text: "Create the saved ones. Their reclaim policy is Retain:"}
	restore.Command, _ = shell.Line("kubectl", "create", "-f", saved) // It is left out if the name is not safe to paste.
	c.adviseReplacing(f.Add(finding.Info, "way-back", "to take %s off the local driver again, once it has been moved:", c.describe()), restore)
}

func (c *auditedClaim) adviseReplacing(found *finding.Finding, create finding.Step) {
	for _, u := range c.users {
		if u.scales() {
			found.AddStep("Stop "+u.String()+":", u.scaleCommand(0)...)
		} else {
			found.AddStep("Stop " + u.String() + ".")
		}
	}
	if c.Name != "" {
		found.AddStep("Delete the claim. This returns when its last pod has gone:", shell.Kubectl(c.Namespace, "delete", "pvc", c.Name)...)
	}
	found.AddStep("Delete the PV. The directory stays:", "kubectl", "delete", "pv", c.pv.Name)
	found.Next = append(found.Next, create)
	for _, u := range c.users {
		if u.scales() {
			found.AddStep("Start "+u.String()+":", u.scaleCommand(u.replicas)...)
		}
	}
}

// manifests returns a PV, and the claim bound to it, in a form that can be created.
func (c *auditedClaim) manifests(pv *corev1.PersistentVolume) string {
	text := toYAML(pv.TypeMeta, pv.ObjectMeta, pv.Spec)
	if c.pvc == nil {
		return text
	}
	spec := *c.pvc.Spec.DeepCopy()
	spec.VolumeName, spec.StorageClassName, spec.DataSource, spec.DataSourceRef = pv.Name, &pv.Spec.StorageClassName, nil, nil
	metadata := metav1.ObjectMeta{Namespace: c.Namespace, Name: c.Name, Labels: c.pvc.Labels, Annotations: userAnnotations(c.pvc)}
	return text + "---\n" + toYAML(metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolumeClaim"}, metadata, spec)
}

// presentPV returns the PV without what ties it to the present claim object, or would have its data deleted.
func (c *auditedClaim) presentPV() *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolume"},
		ObjectMeta: metav1.ObjectMeta{Name: c.pv.Name, Labels: c.pv.Labels, Annotations: userAnnotations(c.pv)},
		Spec:       *c.pv.Spec.DeepCopy(),
	}
	if pv.Spec.PersistentVolumeReclaimPolicy, pv.Spec.ClaimRef = corev1.PersistentVolumeReclaimRetain, nil; c.Name != "" {
		pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: c.Namespace, Name: c.Name}
	}
	return pv
}

func (w workload) scales() bool {
	return !w.custom && (w.kind == "Deployment" || w.kind == "StatefulSet" || w.kind == "ReplicaSet" || w.kind == "ReplicationController")
}

func (w workload) scaleCommand(replicas int) []string {
	return shell.Kubectl(w.Namespace, "scale", strings.ToLower(w.kind), w.Name, "--replicas", strconv.Itoa(replicas))
}

func (c *auditedClaim) localPV(directory string, nodes []string) *corev1.PersistentVolume {
	pv := c.presentPV()
	pv.Spec.PersistentVolumeSource, pv.Spec.MountOptions, pv.Spec.VolumeMode = corev1.PersistentVolumeSource{}, nil, nil
	if pv.Spec.NodeAffinity == nil && len(nodes) == 1 {
		onNode := corev1.NodeSelectorRequirement{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: nodes}
		pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{
			NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{onNode}}},
		}}
	}
	// The handle is what gets fenced, so two PVs for one directory must agree on it, and those of two nodes must not.
	handle := strings.Join(append(affinityValues(pv), directory), ":")
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: objects.LocalDriver, VolumeHandle: handle, VolumeAttributes: map[string]string{"path": directory}}
	return pv
}

// userAnnotations leaves out those that record how the old object was bound, provisioned or mirrored.
func userAnnotations(object metav1.Object) map[string]string {
	kept := map[string]string{}
	for key, value := range object.GetAnnotations() {
		if !strings.Contains(key, "kubernetes.io/") && !verdict.IsMirrored(key) && key != dataNodeAnnotation {
			kept[key] = value
		}
	}
	return kept
}

// toYAML prints an object without the empty status that its own type would add.
func toYAML[Spec corev1.PersistentVolumeSpec | corev1.PersistentVolumeClaimSpec](kind metav1.TypeMeta, metadata metav1.ObjectMeta, spec Spec) string {
	text, err := manifest.ToYAML(struct {
		metav1.TypeMeta
		Metadata metav1.ObjectMeta `json:"metadata"`
		Spec     Spec              `json:"spec"`
	}{kind, metadata, spec})
	if err != nil {
		panic(err) // These types always marshal.
	}
	return string(text)
}
