package cli

import "testing"

func TestAMistypedQuestionIsNotAnsweredNo(t *testing.T) {
	s := &stage{t: t}
	for _, command := range []string{"status", "explain", "audit", "check", "verify"} {
		s.expect(command+" --no-such-flag", exitCouldNotTell, "unknown flag")
		s.expect(command+" one two three", exitCouldNotTell)
	}
	s.expect("status --nodes data", exitCouldNotTell, "--nodes takes no claim")
}
