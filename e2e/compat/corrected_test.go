//go:build compat

package compat

// gone stands for a fact that a build does not have.
const gone = "(gone)"

// corrected lists the results that a release got wrong, each with what it must be now.
var corrected = surface{
	// The ReplicaSet's Deployment is not in the input, so its strategy is unknown.
	"audit mysql-pods.yaml: exit code":     "1",
	"audit mysql-pods.yaml: .clean = true": gone,
	// Nothing keeps the backup on the database's node.
	"audit sound.yaml: exit code":     "1",
	"audit sound.yaml: .clean = true": gone,
	// That command gave a database scope node, and so a second writer.
	"audit risks.yaml: .findings[shared-claim].next[].command is a string": gone,
	// That command deleted a healthy holder for the sake of an unrelated pod.
	"held, explain NS/waiter -o json: .findings[held].next[].command is a string": gone,
}
