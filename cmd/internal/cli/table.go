package cli

import (
	"cmp"
	"io"
	"slices"
	"strings"
	"unicode/utf8"
)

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
