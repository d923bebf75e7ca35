package host

import "testing"

func TestTheNextProxyLearnsWhichJournalsLag(t *testing.T) {
	config := Config{SealDir: t.TempDir()}
	for _, lagging := range []bool{false, true, false} {
		must(t, New(config).SetLagging("volume-a", lagging))
		if next := New(config); next.Lagging("volume-a") != lagging || next.Lagging("volume-b") {
			t.Errorf("it does not see %t for the one volume alone", lagging)
		}
	}
}
