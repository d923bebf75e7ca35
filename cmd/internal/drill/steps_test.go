package drill

import "testing"

func TestWhatKeepsAWriterOut(t *testing.T) {
	for warning, want := range map[string]string{
		// kubelet reports a call that waits for another node only when it ends, after two minutes.
		"FenceRefused: volume a/b is held by pod a/c on node n1":                          "csi-fence",
		"FailedMount: MountVolume.SetUp failed: csi-fence: volume a/b is held by node n1": "csi-fence",
		`FailedAttachVolume: Multi-Attach error for volume "b"`:                           "Kubernetes, which attaches the volume to one node at a time",
		"FenceWouldRefuse: volume a/b is held by pod a/c on node n1":                      "",
		"FenceRefused: the store cannot be reached":                                       "",
		"FailedMount: the lock is held by another client":                                 "",
	} {
		if got := whatKeepsOut([]string{warning}); got != want {
			t.Errorf("%s: got %q, want %q", warning, got, want)
		}
	}
}
