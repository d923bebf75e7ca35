package verdict

import (
	"slices"
	"testing"
)

func TestAMessageNamesTheSameThingsInWhateverOrderTheyWereFound(t *testing.T) {
	for want, names := range map[string][]string{
		"node n1":                     {"n1"},
		"nodes n1, n2":                {"n2", "n1"},
		"nodes n1, n2, n3 and 2 more": {"n5", "n3", "n4", "n1", "n2"},
	} {
		found := slices.Clone(names)
		if got := Some("node", found); got != want || !slices.Equal(found, names) {
			t.Errorf("%v gives %q and leaves %v, want %q", names, got, found, want)
		}
	}
}
