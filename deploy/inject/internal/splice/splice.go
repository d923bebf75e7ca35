// Package splice applies a JSON patch to the text of a YAML or JSON document and leaves every other byte alone.
// YAML libraries print a document anew, which would bury a small change in a large diff.
package splice

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	kyaml "sigs.k8s.io/yaml"
)

// Op is a JSON patch operation.
type Op string

// Add appends to a list, with Last as the end of the path, or adds a key that a map lacks.
const (
	Add     Op = "add"
	Replace Op = "replace"
	Remove  Op = "remove"
)

// Last is the position after a list's last item.
const Last = "-"

// Edit is one operation. A slice of them marshals as a JSON patch.
type Edit struct {
	Op    Op              `json:"op"`
	Path  Path            `json:"path"`
	Value json.RawMessage `json:"value,omitempty"`
}

// Path is a series of keys and list indexes.
type Path []string

// With returns a longer path.
func (p Path) With(steps ...string) Path { return slices.Concat(p, steps) }

// MarshalText spells p as a JSON pointer.
func (p Path) MarshalText() ([]byte, error) {
	var pointer []byte
	for _, step := range p {
		pointer = append(pointer, "/"+strings.NewReplacer("~", "~0", "/", "~1").Replace(step)...)
	}
	return pointer, nil
}

// ApplyJSON returns the edited value of a JSON document, with no regard for its layout.
func ApplyJSON(document []byte, edits []Edit) ([]byte, error) {
	encoded, err := json.Marshal(edits)
	if err != nil {
		return nil, err
	}
	patch, err := jsonpatch.DecodePatch(encoded)
	if err != nil {
		return nil, err
	}
	return patch.Apply(document)
}

// Apply returns the edited text. Where an edit in place would mean something else, as when the place is shared
// through an anchor, it prints the document anew, without comments, and reports inPlace false.
func Apply(text []byte, edits []Edit) (edited []byte, inPlace bool, err error) {
	value, err := kyaml.YAMLToJSON(text)
	if err != nil {
		return nil, false, err
	}
	if value, err = ApplyJSON(value, edits); err != nil {
		return nil, false, err
	}
	if edited, err = applyInPlace(text, edits); err == nil && means(edited, value) {
		return edited, true, nil
	}
	if json.Valid(text) {
		return append(value, '\n'), false, nil
	}
	edited, err = kyaml.JSONToYAML(value)
	return append([]byte("---\n"), edited...), false, err
}

func means(text, value []byte) bool {
	var got, want any
	return kyaml.Unmarshal(text, &got) == nil && json.Unmarshal(value, &want) == nil && reflect.DeepEqual(got, want)
}

var errNoPlace = errors.New("the path has no place of its own in the text")

func applyInPlace(text []byte, edits []Edit) ([]byte, error) {
	for _, edit := range edits {
		s, err := parse(text)
		if err != nil {
			return nil, err
		}
		c, err := s.change(edit)
		if err != nil {
			return nil, err
		}
		if c.from > c.to {
			return nil, errNoPlace
		}
		text = slices.Concat(text[:c.from], []byte(strings.ReplaceAll(c.text, "\n", Newline(text))), text[c.to:])
	}
	return text, nil
}

// Newline returns the line ending that text uses.
func Newline(text []byte) string {
	if line, _, _ := bytes.Cut(text, []byte("\n")); bytes.HasSuffix(line, []byte("\r")) {
		return "\r\n"
	}
	return "\n"
}

// change puts text in place of the bytes from, up to to.
type change struct {
	from, to int
	text     string
}

// entry is an item of a list, or a key of a map with its value. For an item, first is the value.
type entry struct{ first, value *yaml.Node }

func entries(n *yaml.Node) []entry {
	width := 1
	if n.Kind == yaml.MappingNode {
		width = 2
	}
	var all []entry
	for nodes := range slices.Chunk(n.Content, width) {
		all = append(all, entry{first: nodes[0], value: nodes[len(nodes)-1]})
	}
	return all
}

func indexOf(n *yaml.Node, step string) int {
	if n.Kind == yaml.MappingNode {
		return slices.IndexFunc(entries(n), func(e entry) bool { return e.first.Value == step })
	}
	if i, err := strconv.Atoi(step); err == nil && i < len(n.Content) {
		return i
	}
	return -1
}

func (s source) change(edit Edit) (change, error) {
	parent, last := s.root, edit.Path[len(edit.Path)-1]
	for _, step := range edit.Path[:len(edit.Path)-1] {
		i := indexOf(parent, step)
		if i < 0 {
			return change{}, errNoPlace
		}
		parent = entries(parent)[i].value
	}
	if edit.Op == Add && len(parent.Content) > 0 {
		return s.add(parent, last, edit.Value)
	}
	switch i := indexOf(parent, last); {
	case i >= 0 && edit.Op == Replace:
		return s.replace(parent, entries(parent)[i], edit.Value)
	case i >= 0 && edit.Op == Remove && len(entries(parent)) > 1:
		return s.remove(parent, i), nil
	default:
		return change{}, errNoPlace
	}
}

func (s source) add(parent *yaml.Node, key string, value json.RawMessage) (change, error) {
	all := entries(parent)
	last := all[len(all)-1]
	end := s.entryEnd(last)
	single := fmt.Appendf(nil, "[%s]", value)
	if parent.Kind == yaml.MappingNode {
		single = fmt.Appendf(nil, "{%q:%s}", key, value)
	}
	if !isFlow(parent) {
		end = s.lineEnd(end)
		text, err := block(single, s.column(s.entryStart(parent, last)))
		return change{end, end, text}, err
	}
	start := s.start(last.first)
	if !s.startsLine(start) {
		return change{end, end, ", " + string(single[1:len(single)-1])}, nil
	}
	// One entry a line, as kubectl prints JSON.
	indent := string(s.text[s.lineStart(start):start])
	text, err := indentJSON(value, indent)
	if parent.Kind == yaml.MappingNode {
		text = fmt.Sprintf("%q: %s", key, text)
	}
	return change{end, end, ",\n" + indent + text}, err
}

func (s source) replace(parent *yaml.Node, e entry, value json.RawMessage) (change, error) {
	var text string
	switch old, keyLineEnd := e.value, s.lineEnd(s.end(e.first)); {
	case isBlank(old) && !isFlow(parent):
		text, err := block(value, s.column(s.start(e.first))+2)
		return change{keyLineEnd, keyLineEnd, text}, err
	case len(old.Content) > 0 && !isFlow(old) && string(value) == "null":
		return change{from: keyLineEnd, to: s.lineEnd(s.end(old))}, nil
	case len(old.Content) > 0 && !isFlow(old):
		return change{s.afterColon(e.first), s.end(old), " " + string(value)}, nil
	case old.Tag == "!!str" && json.Unmarshal(value, &text) == nil:
		return change{s.start(old), s.end(old), scalar(text, old.Style)}, nil
	default:
		return change{s.start(old), s.end(old), string(value)}, nil
	}
}

// remove undoes add to the byte, and spares the comments around the entry.
func (s source) remove(parent *yaml.Node, i int) change {
	all := entries(parent)
	start, end := s.entryStart(parent, all[i]), s.entryEnd(all[i])
	switch {
	case !isFlow(parent) && s.startsLine(start):
		return change{from: max(0, s.lineStart(start)-len(Newline(s.text))), to: s.lineEnd(end)}
	case i == 0:
		return change{from: start, to: s.entryStart(parent, all[1])}
	default:
		return change{from: s.entryEnd(all[i-1]), to: end}
	}
}
