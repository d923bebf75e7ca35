package splice

import (
	"bytes"
	"regexp"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

// source finds where nodes lie in a text. The parser only says where they start.
// A wrong answer for some exotic spelling does no harm, because Apply checks what the result means.
type source struct {
	text []byte
	root *yaml.Node
	// lines holds the offset of each line.
	lines []int
}

func parse(text []byte) (source, error) {
	var document yaml.Node
	if err := yaml.Unmarshal(text, &document); err != nil {
		return source{}, err
	}
	if len(document.Content) == 0 {
		return source{}, errNoPlace
	}
	s := source{text: text, root: document.Content[0], lines: []int{0}}
	for line := range bytes.Lines(text) {
		s.lines = append(s.lines, s.lines[len(s.lines)-1]+len(line))
	}
	return s, nil
}

var (
	properties   = regexp.MustCompile(`^(?:[&!]\S*\s+)*`)
	doubleQuoted = regexp.MustCompile(`^(?s)"(?:[^"\\]|\\.)*"`)
	singleQuoted = regexp.MustCompile(`^'(?:[^']|'')*'`)
	closingFlow  = regexp.MustCompile(`^(?:[\s,]|#.*)*[\]}]`)
	colon        = regexp.MustCompile(`^\s*:`)
	restOfLine   = regexp.MustCompile(`^[^\r\n]*`)
)

// skip returns the offset after what pattern matches at offset.
func (s source) skip(offset int, pattern *regexp.Regexp) int {
	return offset + len(pattern.Find(s.text[offset:]))
}

func isFlow(n *yaml.Node) bool { return n.Style&yaml.FlowStyle != 0 }

// isBlank reports a value that is not spelled at all, as in "key:".
func isBlank(n *yaml.Node) bool { return n.Tag == "!!null" && n.Value == "" }

func (s source) start(n *yaml.Node) int {
	offset := s.lines[min(n.Line, len(s.lines))-1]
	for range n.Column - 1 {
		_, size := utf8.DecodeRune(s.text[offset:])
		offset += size
	}
	return offset
}

func (s source) end(n *yaml.Node) int {
	start := s.skip(s.start(n), properties)
	switch {
	case len(n.Content) > 0:
		all := entries(n)
		end := s.entryEnd(all[len(all)-1])
		if isFlow(n) {
			return s.skip(end, closingFlow)
		}
		return end
	case isFlow(n):
		return s.skip(min(start+1, len(s.text)), closingFlow)
	case n.Kind == yaml.AliasNode:
		return s.skipLetters(start, "*"+n.Value)
	case n.Style&yaml.DoubleQuotedStyle != 0:
		return s.skip(start, doubleQuoted)
	case n.Style&yaml.SingleQuotedStyle != 0:
		return s.skip(start, singleQuoted)
	case n.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0:
		return s.skipLetters(s.lineEnd(start), n.Value)
	default:
		return s.skipLetters(start, n.Value)
	}
}

// skipLetters passes an unquoted value, which differs from its spelling in white space alone.
func (s source) skipLetters(offset int, value string) int {
	for _, letter := range value {
		if !unicode.IsSpace(letter) {
			_, rest, _ := bytes.Cut(s.text[offset:], utf8.AppendRune(nil, letter))
			offset = len(s.text) - len(rest)
		}
	}
	return offset
}

// entryStart counts the dash of a list item in block style.
func (s source) entryStart(parent *yaml.Node, e entry) int {
	start := s.start(e.first)
	if parent.Kind == yaml.SequenceNode && !isFlow(parent) {
		return max(0, bytes.LastIndexByte(s.text[:start], '-'))
	}
	return start
}

func (s source) entryEnd(e entry) int {
	if isBlank(e.value) && e.first != e.value {
		return s.afterColon(e.first)
	}
	return s.end(e.value)
}

func (s source) afterColon(key *yaml.Node) int { return s.skip(s.end(key), colon) }

func (s source) lineStart(offset int) int { return bytes.LastIndexByte(s.text[:offset], '\n') + 1 }

func (s source) lineEnd(offset int) int { return s.skip(offset, restOfLine) }

func (s source) column(offset int) int { return offset - s.lineStart(offset) }

func (s source) startsLine(offset int) bool {
	return len(bytes.TrimSpace(s.text[s.lineStart(offset):offset])) == 0
}
