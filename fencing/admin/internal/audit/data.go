package audit

import (
	"slices"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/lease"
)

// dataNodeAnnotation, on a hostPath PV, names the node that has its data. Once its pods are stopped, nothing else may tell.
const dataNodeAnnotation = "csi-fence.io/data-node"

// dataPlace is where the data of a PV with no node affinity is.
type dataPlace struct {
	// nodes is empty if nothing tells. fleeting means that only pods do.
	nodes    []string
	fleeting bool
	// mustKnow is set for a cluster, where a PV with no affinity could send its pod to a node without the data.
	mustKnow bool
}

// placesOfClaims goes by each claim's pods or, if it has none, by the nodes that its workloads are pinned to.
func (inv *Inventory) placesOfClaims(workloads []workload) map[lease.Ref]dataPlace {
	places := map[lease.Ref]dataPlace{}
	add := func(claim lease.Ref, node string, fleeting bool) {
		if place := places[claim]; node != "" && !slices.Contains(place.nodes, node) && (fleeting || !place.fleeting) {
			places[claim] = dataPlace{nodes: append(place.nodes, node), fleeting: fleeting}
		}
	}
	for _, object := range inv.pods {
		pod := cluster.PodOf(object)
		for _, use := range pod.Claims {
			add(pod.ClaimOf(use), pod.Node, true)
		}
	}
	for _, w := range workloads {
		for _, u := range w.users() {
			add(u.claim, pinnedTo(w.spec), false)
		}
	}
	return places
}

func (inv *Inventory) findData(c *auditedClaim, byPods dataPlace) dataPlace {
	switch noted := c.pv.Annotations[dataNodeAnnotation]; {
	case noted != "":
		return dataPlace{nodes: []string{noted}}
	case len(byPods.nodes) > 0:
		return byPods
	case c.pvc != nil && c.pvc.Annotations[selectedNode] != "":
		return dataPlace{nodes: []string{c.pvc.Annotations[selectedNode]}}
	case len(inv.csiNodes) == 1:
		return dataPlace{nodes: []string{inv.csiNodes[0].Name}}
	default:
		return dataPlace{mustKnow: inv.live}
	}
}

const selectedNode = "volume.kubernetes.io/selected-node"
