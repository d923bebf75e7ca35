// Package manifest reads Kubernetes objects from files as users save them: YAML with any number of documents,
// JSON, and Lists of either. Values mean what they mean to kubectl.
package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kjson "k8s.io/apimachinery/pkg/util/json"
	"sigs.k8s.io/yaml"
)

// ErrNoObject is Read's error for input that is empty, or has only comments.
var ErrNoObject = errors.New("the input holds no Kubernetes object")

// File is an input's documents. Their texts, joined, are the input in UTF-8.
type File []Document

// Document is one YAML document, with the "---" that starts it, or one JSON value.
type Document struct {
	Text []byte
	// JSON tells that the file is JSON, whose values follow one another with no "---".
	JSON bool
	// Objects is empty for a document of comments, and holds the items of a List.
	Objects []Object
}

// Object is one Kubernetes object, never a List.
type Object struct {
	metav1.TypeMeta
	Namespace, Name string
	// line is where the object's document starts in the file.
	line int
	// Path leads from the document to the object: empty, or {"items", "3"} in a List.
	Path []string
	// Raw is the object as JSON.
	Raw json.RawMessage
}

// String names the object for a message, with any control characters escaped.
func (o Object) String() string {
	name := o.Kind + " " + strings.TrimPrefix(o.Namespace+"/"+o.Name, "/")
	return fmt.Sprintf("%s (line %d)", strings.Trim(strconv.Quote(name), `"`), o.line)
}

// Decode fills a typed object, such as a *appsv1.DaemonSet. Unknown fields are ignored.
func (o Object) Decode(into any) error {
	if err := kjson.Unmarshal(o.Raw, into); err != nil {
		return fmt.Errorf("%s: %w", o, err)
	}
	return nil
}

// Objects returns the objects of all documents, in order.
func (f File) Objects() []Object {
	var objects []Object
	for _, document := range f {
		objects = append(objects, document.Objects...)
	}
	return objects
}

// Read parses all of r. Input with no object in it is an error, since that is what a failed export leaves.
func Read(r io.Reader) (File, error) {
	text, err := io.ReadAll(io.LimitReader(r, MaxSize+1))
	if err != nil {
		return nil, err
	}
	if len(text) > MaxSize {
		return nil, errTooLarge
	}
	if text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text); err != nil {
		return nil, err
	}
	documents, isJSON := split(text)
	if !isJSON {
		if err := checkAliases(documents); err != nil {
			return nil, err
		}
	}
	var file File
	empty := true
	for _, d := range documents {
		raw := d.text
		if !isJSON {
			if raw, err = d.yamlToJSON(); err != nil {
				return nil, err
			}
		}
		document := Document{Text: d.text, JSON: isJSON}
		if raw = bytes.TrimSpace(raw); string(raw) != "null" {
			if document.Objects, err = flatten(Object{line: d.line, Raw: raw}); err != nil {
				return nil, fmt.Errorf("the document at line %d: %w", d.line, err)
			}
			empty = false
		}
		file = append(file, document)
	}
	if empty {
		return nil, ErrNoObject
	}
	return file, nil
}

// located is a document's text, and the line of the file that it starts on.
type located struct {
	text []byte
	line int
}

func split(text []byte) (documents []located, isJSON bool) {
	texts, isJSON := splitJSON(text)
	if !isJSON {
		texts = splitYAML(text)
	}
	line := 1
	for _, text := range texts {
		documents = append(documents, located{text, line})
		line += bytes.Count(text, []byte("\n"))
	}
	return documents, isJSON
}

// splitJSON cuts text before each top-level value, if it is JSON and nothing else.
func splitJSON(text []byte) (values [][]byte, ok bool) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	for start := 0; start < len(text); {
		if decoder.Decode(new(json.RawMessage)) != nil {
			return nil, false
		}
		end := len(text) - len(bytes.TrimLeft(text[decoder.InputOffset():], " \t\r\n"))
		values, start = append(values, text[start:end]), end
	}
	return values, true
}

var (
	documentMarker = regexp.MustCompile(`(?m)^---(\s|$)`)
	topLevelKind   = regexp.MustCompile(`(?m)^kind:`)
)

func splitYAML(text []byte) [][]byte {
	var documents [][]byte
	start := 0
	for _, marker := range documentMarker.FindAllIndex(text, -1) {
		if marker[0] > 0 {
			documents, start = append(documents, text[start:marker[0]]), marker[0]
		}
	}
	return append(documents, text[start:])
}

// parse runs a YAML parser on the document.
func (d located) parse(parser func(text []byte) error) error {
	if parser(d.text) == nil {
		return nil
	}
	// Once more at its place in the file, so that the parser names the right line.
	err := parser(append(bytes.Repeat([]byte("\n"), d.line-1), d.text...))
	return fmt.Errorf("the document at line %d is neither YAML nor JSON: %w", d.line, err)
}

func (d located) yamlToJSON() (raw []byte, err error) {
	if err := d.parse(func(text []byte) error { raw, err = yaml.YAMLToJSON(text); return err }); err != nil {
		return nil, err
	}
	// The parser stops at a "---" that splitYAML did not see, and would silently drop the rest.
	if bytes.Contains(d.text, []byte("\r---")) {
		return nil, fmt.Errorf("the document at line %d ends lines with CR alone: save it with LF or CRLF", d.line)
	}
	// Of a repeated key the last wins, so two files joined without "---" would silently lose the first.
	if len(topLevelKind.FindAll(d.text, 2)) > 1 {
		return nil, fmt.Errorf("the document at line %d has kind twice: put a line of --- between objects", d.line)
	}
	return raw, nil
}

func itemKindOf(kind string) (itemKind string, isList bool) { return strings.CutSuffix(kind, "List") }

// flatten completes o from its Raw, and returns it or, if it is a List, its items.
func flatten(o Object) ([]Object, error) {
	if !bytes.HasPrefix(o.Raw, []byte("{")) {
		return nil, errors.New("want a Kubernetes object or a List, with apiVersion and kind")
	}
	header := struct {
		metav1.TypeMeta
		Metadata struct {
			Namespace string `json:"namespace"`
			Name      string `json:"name"`
		} `json:"metadata"`
		Items json.RawMessage `json:"items"`
	}{TypeMeta: o.TypeMeta}
	if err := kjson.Unmarshal(o.Raw, &header); err != nil {
		return nil, err
	}
	if header.Kind == "" || header.APIVersion == "" {
		return nil, errors.New("apiVersion or kind is missing")
	}
	itemKind, isList := itemKindOf(header.Kind)
	if !isList || header.Items == nil {
		o.TypeMeta, o.Namespace, o.Name = header.TypeMeta, header.Metadata.Namespace, header.Metadata.Name
		return []Object{o}, nil
	}
	if len(o.Path) == 0 {
		if err := checkNesting(o.Raw); err != nil {
			return nil, err
		}
	}
	var items []json.RawMessage
	if err := json.Unmarshal(header.Items, &items); err != nil {
		return nil, fmt.Errorf("items: %w", err)
	}
	var objects []Object
	for i, item := range items {
		found, err := flatten(Object{
			// The API server leaves the type off the items of a typed list.
			TypeMeta: metav1.TypeMeta{APIVersion: header.APIVersion, Kind: itemKind},
			line:     o.line,
			Path:     slices.Concat(o.Path, []string{"items", strconv.Itoa(i)}),
			Raw:      item,
		})
		if err != nil {
			return nil, fmt.Errorf("items[%d]: %w", i, err)
		}
		objects = append(objects, found...)
	}
	return objects, nil
}
