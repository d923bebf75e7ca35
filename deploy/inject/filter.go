package inject

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/csi-fence/csi-fence/deploy/inject/internal/splice"
	"github.com/csi-fence/csi-fence/deploy/manifest"
	"github.com/csi-fence/csi-fence/lease"
)

// Result is a filtered file.
type Result struct {
	Text     []byte
	Warnings []string
}

func (r *Result) warn(format string, args ...any) {
	r.Warnings = append(r.Warnings, fmt.Sprintf(format, args...))
}

// Inject wraps every node plugin in file and adds the RBAC that their service accounts need.
// The namespace, which may be empty, is for workloads that name none.
func Inject(file manifest.File, namespace string, options Options) (Result, error) {
	if err := options.Validate(); err != nil {
		return Result{}, err
	}
	var result Result
	var accounts []lease.Ref
	onWindows := false
	err := result.rewrite(file, func(w workload) error {
		switch err := w.pod.wrap(options); {
		case errors.Is(err, errNoRegistrar):
			return nil
		case errors.Is(err, ErrWindows):
			onWindows = true
			result.warn("%s is left alone: %v", w.Object, err)
			return nil
		case err != nil:
			return err
		}
		if account := result.accountOf(w, namespace); !slices.Contains(accounts, account) {
			accounts = append(accounts, account)
		}
		return w.checkRollout()
	})
	if err != nil {
		return Result{}, err
	}
	if len(accounts) == 0 && !onWindows {
		return Result{}, fmt.Errorf("no registrar: no DaemonSet, StatefulSet or Deployment here has a container with --%s. "+
			"Pass the manifest of the driver's node plugin; if an operator makes that, use the chart's webhook", registrationFlag)
	}
	var rbac []json.RawMessage
	for _, account := range accounts {
		rbac = append(rbac, rbacFor(account, options)...)
	}
	if result.Text, err = appendObjects(result.Text, rbac); err != nil {
		return Result{}, err
	}
	return result, nil
}

// Uninject undoes Inject.
func Uninject(file manifest.File) (Result, error) {
	var result Result
	found := false
	err := result.rewrite(file, func(w workload) error {
		err := w.pod.unwrap()
		if err == nil && slices.ContainsFunc(containersOf(w.pod.Spec), func(c container) bool { return sidecarNames.MatchString(c.Name) }) {
			err = w.pod.checkNamesAreFree()
		}
		found = found || len(w.pod.edits) > 0
		return err
	})
	if err != nil {
		return Result{}, err
	}
	if !found {
		result.warn("no workload here is wrapped")
	}
	return result, nil
}

func (r *Result) accountOf(w workload, namespace string) lease.Ref {
	spec := w.pod.Spec
	account := lease.Ref{
		Namespace: cmp.Or(w.Namespace, namespace, "default"),
		Name:      cmp.Or(spec.ServiceAccountName, spec.DeprecatedServiceAccount, "default"),
	}
	if w.Namespace == "" && namespace == "" {
		r.warn("%s names no namespace, so its RBAC is for namespace default: pass --namespace if it runs elsewhere", w.Object)
	}
	if account.Name == "default" {
		r.warn("%s runs as the default service account, so all pods that do get the proxy's rights: give it its own", w.Object)
	}
	return account
}

// workload is a DaemonSet, StatefulSet or Deployment.
type workload struct {
	manifest.Object
	pod *pod
	// strategy is empty for a StatefulSet, which never surges.
	strategy rollout
}

type rollout struct {
	Type          string `json:"type"`
	RollingUpdate struct {
		MaxSurge *intstr.IntOrString `json:"maxSurge"`
	} `json:"rollingUpdate"`
}

func isWorkload(object manifest.Object) bool {
	return object.GroupVersionKind().Group == appsv1.GroupName &&
		slices.Contains([]string{"daemonset", "statefulset", "deployment"}, strings.ToLower(object.Kind))
}

func readWorkload(object manifest.Object) (workload, error) {
	var fields struct {
		Spec struct {
			Template       json.RawMessage `json:"template"`
			UpdateStrategy rollout         `json:"updateStrategy"`
			Strategy       rollout         `json:"strategy"`
		} `json:"spec"`
	}
	fields.Spec.Template = json.RawMessage("{}")
	if err := object.Decode(&fields); err != nil {
		return workload{}, err
	}
	p, err := newPod(fields.Spec.Template)
	if err != nil {
		return workload{}, fmt.Errorf("%s: %w", object, err)
	}
	return workload{Object: object, pod: p, strategy: cmp.Or(fields.Spec.UpdateStrategy, fields.Spec.Strategy)}, nil
}

// checkRollout refuses a rollout that starts the new pod beside the old one, which would wait for it for ever.
func (w workload) checkRollout() error {
	surges := strings.EqualFold(w.Kind, "Deployment")
	if surge := w.strategy.RollingUpdate.MaxSurge; surge != nil {
		surges = surge.String() != "0" && surge.String() != "0%"
	}
	if surges && w.strategy.Type != "OnDelete" && w.strategy.Type != "Recreate" {
		return errors.New("its rollout surges, and a node can run only one proxy for a driver: " +
			"set rollingUpdate.maxSurge to 0 and maxUnavailable to at least 1")
	}
	return nil
}

// rewrite sets r.Text to file, less the RBAC that Inject added, with the edits that change makes to each workload's pod.
func (r *Result) rewrite(file manifest.File, change func(workload) error) error {
	for _, document := range file {
		if len(document.Objects) == 1 && len(document.Objects[0].Path) == 0 && isInjectedRBAC(document.Objects[0]) {
			r.dropDocument(document)
			continue
		}
		var edits, removals []splice.Edit
		for _, object := range document.Objects {
			if isInjectedRBAC(object) {
				removals = slices.Insert(removals, 0, splice.Edit{Op: splice.Remove, Path: object.Path})
			}
			if !isWorkload(object) {
				continue
			}
			w, err := readWorkload(object)
			if err != nil {
				return err
			}
			if err := change(w); err != nil {
				return fmt.Errorf("%s: %w", object, err)
			}
			for _, edit := range w.pod.edits {
				edit.Path = slices.Concat(object.Path, []string{"spec", "template"}, edit.Path)
				edits = append(edits, edit)
			}
		}
		if err := r.keepDocument(document, append(edits, removals...)); err != nil {
			return err
		}
	}
	return nil
}

func (r *Result) keepDocument(document manifest.Document, edits []splice.Edit) error {
	if len(edits) == 0 {
		r.Text = append(r.Text, document.Text...)
		return nil
	}
	text, inPlace, err := splice.Apply(document.Text, edits)
	if err != nil {
		return fmt.Errorf("%s: %w", document.Objects[0], err)
	}
	if !inPlace {
		r.warn("%s cannot be edited in place, most likely because of a YAML anchor: it is printed anew, without comments", document.Objects[0])
	}
	r.Text = append(r.Text, text...)
	return nil
}

// dropDocument undoes appendObjects, which ends the file as the original ended: with a newline or without.
func (r *Result) dropDocument(document manifest.Document) {
	if !bytes.HasSuffix(document.Text, []byte("\n")) {
		r.Text = bytes.TrimSuffix(r.Text, []byte(splice.Newline(r.Text)))
	}
}

// appendObjects adds objects in the manner of the file: as YAML documents, as items of a JSON List, or as JSON values.
func appendObjects(text []byte, objects []json.RawMessage) ([]byte, error) {
	file, err := manifest.Read(bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	if first := file[0]; first.JSON && len(file) == 1 && isMixedList(first.Text) && len(objects) > 0 {
		var edits []splice.Edit
		for _, object := range objects {
			edits = append(edits, splice.Edit{Op: splice.Add, Path: splice.Path{"items", splice.Last}, Value: object})
		}
		text, _, err = splice.Apply(text, edits)
		return text, err
	}
	newline := []byte(splice.Newline(text))
	for _, object := range objects {
		added := string(object) + "\n"
		if !file[0].JSON {
			if added, err = splice.YAML(object); err != nil {
				return nil, err
			}
			added = "---\n" + added
		}
		if !bytes.HasSuffix(text, []byte("\n")) {
			added = "\n" + added[:len(added)-1]
		}
		text = append(text, bytes.ReplaceAll([]byte(added), []byte("\n"), newline)...)
	}
	return text, nil
}

// isMixedList tells a List, which takes any kind of item, from a DaemonSetList.
func isMixedList(document []byte) bool {
	var list struct{ Kind string }
	return json.Unmarshal(document, &list) == nil && list.Kind == "List"
}
