package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"k8s.io/apimachinery/pkg/util/duration"
	"sigs.k8s.io/yaml"
)

// outputFormat is the value of -o. It is empty for text.
type outputFormat string

const (
	outputWide outputFormat = "wide"
	outputJSON outputFormat = "json"
	outputYAML outputFormat = "yaml"
)

func (f *outputFormat) addFlag(cmd *cobra.Command, more ...outputFormat) {
	var known []string
	for _, format := range append(more, outputJSON, outputYAML) {
		known = append(known, string(format))
	}
	parse := func(text string) (outputFormat, error) {
		if !slices.Contains(known, strings.ToLower(text)) {
			return "", fmt.Errorf("%q is not one of %v", text, known)
		}
		return outputFormat(strings.ToLower(text)), nil
	}
	cmd.Flags().VarP(newChoice(f, "", parse), "output", "o", "output format: "+strings.Join(known, ", "))
	completeFlag(cmd, "output", cobra.FixedCompletions(known, cobra.ShellCompDirectiveNoFileComp))
}

func (f outputFormat) isData() bool { return f == outputJSON || f == outputYAML }

// writeData prints one document, so that a watch can print a stream of them.
func (f outputFormat) writeData(w io.Writer, value any) error {
	if f == outputJSON {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(value)
	}
	document, err := yaml.Marshal(value)
	if err == nil {
		_, err = fmt.Fprintf(w, "---\n%s", document)
	}
	return err
}

// printable keeps text from records and objects from steering the terminal or forging a line.
func printable(text string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return text
	}
	return strconv.Quote(text)
}

func warn(cmd *cobra.Command, warnings []string) {
	for _, warning := range warnings {
		cmd.PrintErrln("warning:", printable(warning))
	}
}

func age(since time.Time) string { return duration.HumanDuration(max(0, wallClock().Sub(since))) }

// colour is an ANSI colour code, or empty for none.
type colour string

const (
	red    colour = "31"
	green  colour = "32"
	yellow colour = "33"
)

func (c colour) paint(w io.Writer, text string) string {
	if c == "" || !isTerminal(w) || os.Getenv("NO_COLOR") != "" {
		return text
	}
	return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
}

func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// column is one column of a table of T.
type column[T any] struct {
	title  string
	text   func(T) string
	colour func(T) colour
	hidden bool
}

// table remembers its widths, so that the rows of a watch line up under the first.
type table[T any] struct {
	columns []column[T]
	widths  []int
}

func newTable[T any](columns ...column[T]) *table[T] {
	return &table[T]{columns: slices.DeleteFunc(columns, func(c column[T]) bool { return c.hidden })}
}

func (t *table[T]) write(w io.Writer, items []T) error {
	const gap = 3
	var rows [][]string
	if t.widths == nil {
		t.widths, rows = make([]int, len(t.columns)), append(rows, t.row(func(c column[T]) string { return c.title }))
	}
	headers := len(rows)
	for _, item := range items {
		rows = append(rows, t.row(func(c column[T]) string { return cmp.Or(printable(c.text(item)), "-") }))
	}
	for _, row := range rows {
		for i, cell := range row {
			t.widths[i] = max(t.widths[i], utf8.RuneCountInString(cell))
		}
	}
	var out strings.Builder
	for r, row := range rows {
		for i, cell := range row {
			padding := strings.Repeat(" ", t.widths[i]-utf8.RuneCountInString(cell)+gap)
			if i == len(row)-1 {
				padding = "\n"
			}
			if pick := t.columns[i].colour; pick != nil && r >= headers {
				cell = pick(items[r-headers]).paint(w, cell)
			}
			out.WriteString(cell + padding)
		}
	}
	_, err := io.WriteString(w, out.String())
	return err
}

func (t *table[T]) row(cell func(column[T]) string) []string {
	row := make([]string, len(t.columns))
	for i, c := range t.columns {
		row[i] = cell(c)
	}
	return row
}
