package cli

import (
	"fmt"
	"slices"
	"strings"
)

// choice is a flag that takes one of a few words.
type choice[T ~string] struct {
	value *T
	parse func(string) (T, error)
}

func newChoice[T ~string](value *T, initial T, parse func(string) (T, error)) choice[T] {
	*value = initial
	return choice[T]{value: value, parse: parse}
}

func (c choice[T]) String() string { return string(*c.value) }

func (c choice[T]) Type() string { return "string" }

func (c choice[T]) Set(text string) (err error) {
	*c.value, err = c.parse(text)
	return err
}

// oneOf reads any of these words, in any letter case.
func oneOf[T ~string](known ...T) func(string) (T, error) {
	return func(text string) (T, error) {
		if i := slices.IndexFunc(known, func(word T) bool { return strings.EqualFold(string(word), text) }); i >= 0 {
			return known[i], nil
		}
		return "", fmt.Errorf("%q is not one of %v", text, known)
	}
}
