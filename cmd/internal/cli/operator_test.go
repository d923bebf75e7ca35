package cli

import "testing"

// The scenes share one API server, because starting it takes longer than they do.
func TestOperatorCommands(t *testing.T) {
	kubeOnly, etcdOnly, both := []storeKind{kubeStore}, []storeKind{etcdStore}, []storeKind{kubeStore, etcdStore}
	scenes := []struct {
		name   string
		stores []storeKind
		play   func(*stage)
	}{
		{"StatusGivesEachClaimAVerdict", both, statusGivesEachClaimAVerdict},
		{"StatusNeedsNoKubernetes", etcdOnly, statusNeedsNoKubernetes},
		{"StatusFollowsAHandover", both, statusFollowsAHandover},
		{"StatusWarnsOfAnEmptyStore", kubeOnly, statusWarnsOfAnEmptyStore},
	}
	th := openTheatre(t)
	for _, scene := range scenes {
		for _, store := range scene.stores {
			t.Run(scene.name+"/"+string(store), func(t *testing.T) { scene.play(th.newStage(t, store)) })
		}
	}
}
