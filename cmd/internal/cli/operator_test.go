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
		{"StatusTakesNoObstacleForAnEdit", kubeOnly, statusTakesNoObstacleForAnEdit},
		{"StatusNeedsNoKubernetes", etcdOnly, statusNeedsNoKubernetes},
		{"StatusFollowsAHandover", both, statusFollowsAHandover},
		{"StatusWarnsOfAnEmptyStore", kubeOnly, statusWarnsOfAnEmptyStore},
		{"NoCommandTakesAnAbsentStoreForAnEmptyOne", both, noCommandTakesAnAbsentStoreForAnEmptyOne},
		{"ExplainSaysWhyAPodDoesNotStart", kubeOnly, explainSaysWhyAPodDoesNotStart},
		{"ExplainSaysWhyAPodDoesNotGo", kubeOnly, explainSaysWhyAPodDoesNotGo},
		{"ExplainLeadsOutOfADamagedRecord", kubeOnly, explainLeadsOutOfADamagedRecord},
		{"ExplainGivesNoFalseAllClear", kubeOnly, explainGivesNoFalseAllClear},
		{"ExplainSparesAHealthyWriter", kubeOnly, explainSparesAHealthyWriter},
		{"EveryAnswerNamesTheHoldersPods", kubeOnly, everyAnswerNamesTheHoldersPods},
		{"NothingIsSafeOrAutoWithNoController", kubeOnly, nothingIsSafeOrAutoWithNoController},
		{"CheckSeesANodeThatKubernetesHasLost", kubeOnly, checkSeesANodeThatKubernetesHasLost},
		{"StatusSaysWhatHasNoEffectYet", kubeOnly, statusSaysWhatHasNoEffectYet},
		{"AuditReadsFiles", kubeOnly, auditReadsFiles},
		{"AuditLeadsFromHostPathToTheLocalDriver", kubeOnly, auditLeadsFromHostPathToTheLocalDriver},
		{"CheckNamesWhatIsUnderWay", both, checkNamesWhatIsUnderWay},
		{"CheckBelievesNoClock", kubeOnly, checkBelievesNoClock},
		{"CheckWaitsForADrain", kubeOnly, checkWaitsForADrain},
		{"VerifyKnowsTheCurrentToken", both, verifyKnowsTheCurrentToken},
		{"ReleaseAsksALiveNodeToSeal", both, releaseAsksALiveNodeToSeal},
		{"ReleaseTakesFromASilentNodeOnlyOnOnesWord", both, releaseTakesFromASilentNodeOnlyOnOnesWord},
		{"ReleaseStopsIfThingsChangeAtThePrompt", both, releaseStopsIfThingsChangeAtThePrompt},
		{"ReleaseKillsNobodyForASealThatCannotBe", kubeOnly, releaseKillsNobodyForASealThatCannotBe},
		{"ReleaseCanBeCancelled", both, releaseCanBeCancelled},
		{"ReleaseFreesWhatAReinstalledNodeLeftBehind", kubeOnly, releaseFreesWhatAReinstalledNodeLeftBehind},
		{"ReleaseKnowsANodeIsOnByItsOtherProxy", kubeOnly, releaseKnowsANodeIsOnByItsOtherProxy},
		{"EveryOrderThatWeakensTheFenceAsks", kubeOnly, everyOrderThatWeakensTheFenceAsks},
		{"ModeFindsWaitersThatNoProxyReports", kubeOnly, modeFindsWaitersThatNoProxyReports},
		{"AWindowsNodeIsALimitAndNoFault", kubeOnly, aWindowsNodeIsALimitAndNoFault},
		{"AFilesystemThatStaysOpenIsExplained", kubeOnly, aFilesystemThatStaysOpenIsExplained},
		{"ANodeThatStaysTaintedIsExplained", kubeOnly, aNodeThatStaysTaintedIsExplained},
		{"ModeAndMaintenanceWaitForEveryProxy", both, modeAndMaintenanceWaitForEveryProxy},
		{"HistoryOutlivesRestarts", both, historyOutlivesRestarts},
		{"ASupportBundleHasNothingSecret", kubeOnly, aSupportBundleHasNothingSecret},
		{"CleanupLeavesNothing", both, cleanupLeavesNothing},
		{"CleanupNamesThePodsThatAreLeftSealed", both, cleanupNamesThePodsThatAreLeftSealed},
		{"ADeletedNamespaceComesBackWithItsRecords", kubeOnly, aDeletedNamespaceComesBackWithItsRecords},
		{"NoOrderOverlooksANewerRecord", both, noOrderOverlooksANewerRecord},
		{"NoOrderOverlooksADamagedProxy", both, noOrderOverlooksADamagedProxy},
		{"ATenantIsServedByTheMirror", kubeOnly, aTenantIsServedByTheMirror},
		{"ThePlansPrepareWithTheirOwnRights", kubeOnly, thePlansPrepareWithTheirOwnRights},
	}
	th := openTheatre(t)
	for _, scene := range scenes {
		for _, store := range scene.stores {
			t.Run(scene.name+"/"+string(store), func(t *testing.T) { scene.play(th.newStage(t, store)) })
		}
	}
}
