// Package shell writes commands that are safe to paste into a shell.
package shell

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// suggestedFlags are the flags of the commands that findings suggest. Any other word that starts with a dash is
// someone's name for an object: the API server takes "--server=elsewhere" as a pod's claimName.
var suggestedFlags = []string{
	"-A", "-c", "-f", "-l", "-n", "-o", "-p", "--cancel", "--driver", "--fencing-token", "--field-selector", "--for", "--ignore-not-found", "--node", "--node-is-off",
	"--nodes", "--overwrite", "--previous", "--print-values", "--reason", "--replicas", "--target", "--type", "--watch",
}

// zsh expands a word that starts with "=".
var needsNoQuotes = regexp.MustCompile(`^[\w@%+:,./-][\w@%+=:,./-]*$`)

// Line returns one line of printable text, from which a POSIX shell gives a program exactly these words.
// It fails for a word that quotes cannot make safe to paste.
func Line(words ...string) (string, error) {
	quoted := make([]string, len(words))
	for i, word := range words {
		switch {
		case !utf8.ValidString(word) || strings.ContainsFunc(word, func(r rune) bool { return !strconv.IsPrint(r) }):
			return "", fmt.Errorf("%.80q has an unprintable character", word)
		case strings.HasPrefix(word, "-") && !slices.Contains(suggestedFlags, word):
			return "", fmt.Errorf("%.80q would be taken for a flag", word)
		case needsNoQuotes.MatchString(word):
			quoted[i] = word
		default:
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " "), nil
}

// InSentence returns a command for the end of a message, or why there is none.
func InSentence(words ...string) string {
	line, err := Line(words...)
	if err != nil {
		return fmt.Sprintf("(no command is given, because %v)", err)
	}
	return line
}

// Kubectl returns the words of a kubectl command in a namespace.
func Kubectl(namespace string, words ...string) []string {
	return slices.Concat([]string{"kubectl", "-n", namespace}, words)
}
