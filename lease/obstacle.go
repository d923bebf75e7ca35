package lease

import "cmp"

// Obstacle is why a volume or a node cannot fail over by itself.
type Obstacle string

// The obstacles.
const (
	ObstaclePinned        Obstacle = "pinned"
	ObstacleUnsealable    Obstacle = "unsealable"
	ObstacleNoWatchdog    Obstacle = "no-watchdog"
	ObstacleWatchdogBusy  Obstacle = "watchdog-busy"
	ObstacleNoCgroupKill  Obstacle = "no-cgroup-kill"
	ObstacleOneNode       Obstacle = "one-node"
	ObstacleUnwrapped     Obstacle = "unwrapped"
	ObstacleNoController  Obstacle = "no-controller"
	ObstacleMaintenance   Obstacle = "maintenance"
	ObstacleStopping      Obstacle = "stopping"
	ObstacleJournal       Obstacle = "journal"
	ObstacleNoConsent     Obstacle = "no-consent"
	ObstacleNoWitnessList Obstacle = "no-witness-list"
	ObstacleAllSilent     Obstacle = "all-silent"
)

// The obstacles that only FailoverDetach meets.
const (
	ObstacleNoAttach       Obstacle = "no-attach"
	ObstacleKubeletAlive   Obstacle = "kubelet-alive"
	ObstacleKubeletUnknown Obstacle = "kubelet-unknown"
	ObstacleOtherVolume    Obstacle = "other-volume"
	ObstacleDetachNotBegun Obstacle = "detach-not-begun"
	ObstacleDetachPending  Obstacle = "detach-pending"
	ObstacleDetachFails    Obstacle = "detach-fails"
	ObstacleDetachUnproven Obstacle = "detach-unproven"
)

var obstacleTexts = map[Obstacle]string{
	ObstaclePinned:        "the PV's node affinity pins it to one node",
	ObstacleUnsealable:    "it cannot be sealed: its filesystem is not ext4 or XFS or not its own, or something outside its pods can write to it (the proxy's log says which)",
	ObstacleNoWatchdog:    "the node has no watchdog",
	ObstacleWatchdogBusy:  "another program has the node's watchdog open",
	ObstacleNoCgroupKill:  "the node cannot seal: it needs pods in cgroup v2, with cgroup.kill (Linux 5.14)",
	ObstacleOneNode:       "no other node could take the volume",
	ObstacleUnwrapped:     "not every node of the driver is wrapped and enforcing",
	ObstacleNoController:  "no controller is running, or it has not examined the driver yet",
	ObstacleMaintenance:   "a maintenance window is open",
	ObstacleStopping:      "the proxy is shutting down",
	ObstacleJournal:       "the node's journal is damaged or cannot be written",
	ObstacleNoConsent:     "too few of the node's witnesses have consented, so it may still be writing",
	ObstacleNoWitnessList: "an older csi-fence has dropped the node's witnesses from its record, so none can consent",
	ObstacleAllSilent:     "no other usable node of its driver sends heartbeats either: check that the store takes writes, and that the proxies still have their rights",

	ObstacleNoAttach:       "its driver has no attach step, so nothing can cut a node off",
	ObstacleKubeletAlive:   "kubelet on that node still sends heartbeats, so the writer may be healthy",
	ObstacleKubeletUnknown: "the controller cannot read kubelet's heartbeats, the Leases in kube-node-lease",
	ObstacleOtherVolume:    "a pod that uses it also writes a volume that stays on that node",
	ObstacleDetachNotBegun: "the controller has not been able to move its pods, so the detach has not begun (its log and the pods' Events say why)",
	ObstacleDetachPending:  "the driver has not finished detaching it",
	ObstacleDetachFails:    "the driver fails to detach it",
	ObstacleDetachUnproven: "nothing proves that it was detached: its VolumeAttachment went too early or lost a finalizer, or another machine has its node's name",
}

// String is for people, and may be reworded. An obstacle that only a later version knows is given by its code.
func (o Obstacle) String() string { return cmp.Or(obstacleTexts[o], string(o)) }
