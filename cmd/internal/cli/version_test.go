package cli

import (
	"runtime/debug"
	"testing"
)

func TestTheCommitIsKnownAfterGoInstall(t *testing.T) {
	for name, info := range map[string]debug.BuildInfo{
		"in a clone":    {Main: debug.Module{Version: "(devel)"}, Settings: []debug.BuildSetting{{Key: "vcs.revision", Value: "0123456789abcdef0123"}}},
		"of the module": {Main: debug.Module{Version: "v0.0.0-20260314090000-0123456789ab"}},
	} {
		if got := commitOf(&info); got != "0123456789ab" {
			t.Errorf("%s: got %q", name, got)
		}
	}
}
