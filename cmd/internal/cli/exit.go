package cli

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"
)

// The exit codes of the commands that answer a question.
const (
	exitNo           = 1
	exitCouldNotTell = 2
)

// exitError ends the process with code. Without a cause, the command has already said why.
type exitError struct {
	code  int
	cause error
}

func (e exitError) Error() string {
	if e.cause == nil {
		return fmt.Sprintf("exit status %d", e.code)
	}
	return e.cause.Error()
}

func (e exitError) Unwrap() error { return e.cause }

func couldNotTell(err error) error {
	return exitError{code: exitCouldNotTell, cause: fmt.Errorf("could not tell: %w", err)}
}

// answer is the result of a command that has printed its answer, or failed to.
func answer(yes bool, printErr error) error {
	switch {
	case printErr != nil:
		return couldNotTell(printErr)
	case !yes:
		return exitError{code: exitNo}
	default:
		return nil
	}
}

// answersByExitCode keeps a mistyped command line from passing for the answer "no".
func answersByExitCode(cmd *cobra.Command) *cobra.Command {
	misused := func(err error) error {
		if err == nil {
			return nil
		}
		return exitError{code: exitCouldNotTell, cause: err}
	}
	checkArgs := cmd.Args
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return misused(err) })
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		return misused(cmp.Or(checkArgs(cmd, args), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups()))
	}
	return cmd
}
