package cli

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"strings"
)

// confirmed takes anything but yes, the end of the input and an interrupt as no.
func confirmed(ctx context.Context, in io.Reader, out io.Writer) bool {
	fmt.Fprint(out, "Go ahead? [y/N] ")
	typed := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(in).ReadString('\n')
		typed <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case <-ctx.Done():
		fmt.Fprintln(out)
		return false
	case line := <-typed:
		if !isTerminal(in) {
			fmt.Fprintln(out, printable(line))
		}
		return line == "y" || line == "yes"
	}
}
