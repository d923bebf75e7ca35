package splice

import (
	"bytes"
	"encoding/json"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	kyaml "sigs.k8s.io/yaml"
)

// YAML prints a JSON value in block style, with its keys in their order.
func YAML(value json.RawMessage) (string, error) {
	var node yaml.Node
	if err := yaml.Unmarshal(value, &node); err != nil {
		return "", err
	}
	unquote(&node)
	var text strings.Builder
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	err := encoder.Encode(&node)
	return text.String(), err
}

func unquote(n *yaml.Node) {
	if n.Tag != "!!str" || canBePlain(n.Value) {
		n.Style = 0
	} else if strings.Contains(n.Value, `"`) {
		n.Style = yaml.SingleQuotedStyle
	}
	for _, child := range n.Content {
		unquote(child)
	}
}

// canBePlain asks kubectl's own parser, to which "on" and "no" are booleans.
func canBePlain(text string) bool {
	var items []any
	return kyaml.Unmarshal([]byte("- "+text), &items) == nil && len(items) == 1 && items[0] == text
}

// block prints value as lines that follow the end of another line.
func block(value json.RawMessage, indent int) (string, error) {
	text, err := YAML(value)
	lineBreak := "\n" + strings.Repeat(" ", indent)
	return lineBreak + strings.ReplaceAll(strings.TrimSuffix(text, "\n"), "\n", lineBreak), err
}

// scalar prints text in the style of the value that it replaces.
func scalar(text string, style yaml.Style) string {
	switch {
	case style&yaml.SingleQuotedStyle != 0:
		return "'" + strings.ReplaceAll(text, "'", "''") + "'"
	case style == 0 && canBePlain(text):
		return text
	default:
		return strconv.Quote(text)
	}
}

func indentJSON(value json.RawMessage, prefix string) (string, error) {
	var text bytes.Buffer
	err := json.Indent(&text, value, prefix, "    ")
	return text.String(), err
}
