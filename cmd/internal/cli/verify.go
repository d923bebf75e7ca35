package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/csi-fence/csi-fence/lease"
)

// tokenFlag is always decimal, and may come from a file with its newline.
type tokenFlag lease.Token

const tokenFlagName = "fencing-token"

func (t *tokenFlag) String() string { return lease.Token(*t).String() }

func (t *tokenFlag) Type() string { return "int" }

func (t *tokenFlag) Set(text string) error {
	token, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	if err != nil || token <= 0 {
		return errors.New("a token is a positive decimal number")
	}
	*t = tokenFlag(token)
	return nil
}

func newVerifyCommand() *cobra.Command {
	var o operatorOptions
	var token tokenFlag
	cmd := &cobra.Command{
		Use:   "verify PVC --fencing-token N",
		Short: "Say whether a token is the claim's current one",
		Long: `Say whether a token is the claim's current one, from the store itself.

The volume can move right after the answer. csi-fence fences the mount, and not the program that asks.

Exit codes: 0 current, 1 stale, 2 could not tell.`,
		Example:           `  csi-fence verify data-pg -n db --fencing-token "$(cat /etc/podinfo/token)"`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: o.completeNames("persistentvolumeclaims"),
		RunE: func(cmd *cobra.Command, args []string) error {
			op, err := o.connect(cmd)
			if err != nil {
				return couldNotTell(err)
			}
			result, err := op.Verify(cmd.Context(), op.claimNamed(args[0]), lease.Token(token))
			if err != nil {
				return couldNotTell(err)
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), printable(result.Message))
			return answer(result.Current, err)
		},
	}
	o.addFlags(cmd)
	o.addNamespaceFlag(cmd)
	cmd.Flags().Var(&token, tokenFlagName, "the token to verify")
	cobra.CheckErr(cmd.MarkFlagRequired(tokenFlagName))
	return answersByExitCode(cmd)
}
