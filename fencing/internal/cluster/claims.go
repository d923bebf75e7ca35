package cluster

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"k8s.io/client-go/kubernetes"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	lookupsAtOnce = 16
	// freshFor is how long a claim and a PV that were read for one stage may serve another.
	freshFor = 3 * time.Second
)

// podClaim is one pod's use of a claim. A claim cannot be replaced or bound anew while a pod uses it.
type podClaim struct {
	pod   lease.PodUID
	claim lease.Ref
}

// A lookup follows one claim to its PV. All the stages that wait for it share it.
type lookup struct {
	began time.Time
	// done is closed once the fields below are set. pv stays empty if the claim has none.
	done chan struct{}
	pv   string
	key  lease.VolumeKey
	err  error
	// read serves one stage, and only while it is fresh. The index's lock guards it.
	read   objects
	readAt time.Time
}

// claimIndex remembers which PV each claim of the node's pods has.
type claimIndex struct {
	client kubernetes.Interface
	turns  chan struct{}

	mu sync.Mutex
	// lookups are under way, or have found a PV.
	lookups map[podClaim]*lookup
	sweptAt time.Time
}

// search returns the name of the PV with this key among the pods' claims, and its objects if they were just read.
func (x *claimIndex) search(ctx context.Context, pods []rules.Pod, key lease.VolumeKey) (pv string, found objects, err error) {
	began := time.Now()
	// A stage is nearly always for a pod that has not started, so the claims of the others are read last.
	for _, pending := range []bool{true, false} {
		for again := true; again; {
			again = false
			for _, l := range x.candidates(ctx, pods, key, pending) {
				select {
				case <-l.done:
				case <-ctx.Done():
					return "", found, fmt.Errorf("read the claims of the node's pods: %w", ctx.Err())
				}
				switch {
				case l.pv != "" && l.key == key:
					return l.pv, x.takeRead(l, began), nil
				case l.pv == "" && l.began.Before(began):
					again = true // The claim may have been bound since.
				default:
					err = cmp.Or(err, l.err)
				}
			}
		}
	}
	return "", found, err
}

// candidates returns the lookup that has found the key, or else those that still may. It starts any that are missing.
func (x *claimIndex) candidates(ctx context.Context, pods []rules.Pod, key lease.VolumeKey, pending bool) (running []*lookup) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.sweep(pods)
	var missing []podClaim
	for i := range pods {
		pod := &pods[i]
		for _, use := range pod.Claims {
			id := claimOf(pod, use)
			switch l := x.lookups[id]; {
			case l == nil:
				if pod.Pending == pending && !pod.Terminal {
					missing = append(missing, id)
				}
			case l.pv == "":
				running = append(running, l)
			case l.key == key:
				return []*lookup{l}
			}
		}
	}
	for _, id := range missing {
		running = append(running, x.start(ctx, id))
	}
	return running
}

// start needs the lock.
func (x *claimIndex) start(ctx context.Context, id podClaim) *lookup {
	l := &lookup{began: time.Now(), done: make(chan struct{})}
	x.lookups[id] = l
	go x.run(context.WithoutCancel(ctx), id, l)
	return l
}

// keyOf returns the volume behind one claim of the node's pods, or the zero key.
func (x *claimIndex) keyOf(ctx context.Context, pods []rules.Pod, id podClaim) lease.VolumeKey {
	x.mu.Lock()
	x.sweep(pods)
	l := x.lookups[id]
	if l == nil {
		l = x.start(ctx, id)
	}
	x.mu.Unlock()
	select {
	case <-l.done:
		return l.key
	case <-ctx.Done():
		return lease.VolumeKey{}
	}
}

func claimOf(pod *rules.Pod, use rules.ClaimUse) podClaim {
	return podClaim{pod.UID, lease.Ref{Namespace: pod.Namespace, Name: use.Name}}
}

// sweep forgets the claims of pods that are gone, and objects that are no longer fresh.
func (x *claimIndex) sweep(pods []rules.Pod) {
	if time.Since(x.sweptAt) <= freshFor {
		return
	}
	used := make(map[podClaim]bool, len(pods))
	for i := range pods {
		for _, use := range pods[i].Claims {
			used[claimOf(&pods[i], use)] = true
		}
	}
	for id, l := range x.lookups {
		// A recent one may be for a pod that is newer than this list.
		if l.pv != "" && time.Since(l.readAt) > freshFor {
			if l.read = (objects{}); !used[id] {
				delete(x.lookups, id)
			}
		}
	}
	x.sweptAt = time.Now()
}

func (x *claimIndex) takeRead(l *lookup, asked time.Time) (read objects) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if asked.Sub(l.readAt) <= freshFor {
		read = l.read
	}
	l.read = objects{}
	return read
}

func (x *claimIndex) run(ctx context.Context, id podClaim, l *lookup) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	x.turns <- struct{}{}
	readAt := time.Now()
	read, err := x.follow(ctx, id.claim)
	<-x.turns

	x.mu.Lock()
	defer x.mu.Unlock()
	defer close(l.done)
	if l.err = err; read.pv == nil {
		delete(x.lookups, id)
		return
	}
	l.pv, l.key, l.read, l.readAt = read.pv.Name, KeyOf(read.pv), read, readAt
}

func (x *claimIndex) follow(ctx context.Context, claim lease.Ref) (read objects, err error) {
	read.claim, err = get(ctx, "PersistentVolumeClaim", claim.Name, x.client.CoreV1().PersistentVolumeClaims(claim.Namespace).Get)
	if read.claim != nil && read.claim.Spec.VolumeName != "" {
		read.pv, err = get(ctx, "PersistentVolume", read.claim.Spec.VolumeName, x.client.CoreV1().PersistentVolumes().Get)
	}
	return read, err
}
