package cluster

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

const component = "csi-fence"

// ElectionLease is the Lease that the leading controller renews.
const ElectionLease = "csi-fence-controller"

// EventReason is the reason of an Event.
type EventReason string

// The reasons. All but EventReleased and EventResumed are warnings.
const (
	EventRefused     EventReason = "FenceRefused"
	EventWouldRefuse EventReason = "FenceWouldRefuse"
	EventTwoWriters  EventReason = "FenceTwoWriters"
	EventUnrecorded  EventReason = "FenceUnrecorded"
	EventSealed      EventReason = "FenceSealed"
	EventResumed     EventReason = "FenceResumed"
	EventReleased    EventReason = "FenceReleased"
	EventDetaching   EventReason = "FenceDetaching"
	EventMoved       EventReason = "FenceMoved"
	EventCannotMove  EventReason = "FenceCannotMove"
	EventStranded    EventReason = "FenceStranded"
	EventDeadlock    EventReason = "FenceDeadlock"
)

// Event is news about a volume, for its claim and for some pods.
type Event struct {
	Reason  EventReason
	Message string
	// Volume has no claim in an Event that is for the pods alone.
	Volume lease.Subject
	Pods   []lease.Pod
}

// ReleasedEvent announces a record's last release.
func ReleasedEvent(v lease.Volume) Event {
	return Event{Reason: EventReleased, Message: rules.ReleasedMessage(v), Volume: v.Subject}
}

// Type returns corev1.EventTypeNormal or corev1.EventTypeWarning.
func (e Event) Type() string {
	if e.Reason == EventReleased || e.Reason == EventResumed {
		return corev1.EventTypeNormal
	}
	return corev1.EventTypeWarning
}

// Objects returns those of the claim and the pods whose names are known.
func (e Event) Objects() []*corev1.ObjectReference {
	var objects []*corev1.ObjectReference
	add := func(kind string, ref lease.Ref, uid string) {
		if ref.Name != "" {
			objects = append(objects, &corev1.ObjectReference{APIVersion: "v1", Kind: kind, Namespace: ref.Namespace, Name: ref.Name, UID: types.UID(uid)})
		}
	}
	add("PersistentVolumeClaim", e.Volume.Claim, e.Volume.ClaimUID)
	for _, pod := range e.Pods {
		add("Pod", pod.Ref, string(pod.UID))
	}
	return objects
}

// Events sends Events in the background. Nothing waits for one.
type Events struct{ recorder record.EventRecorder }

// NewEvents sends until ctx ends. host is the node, or empty for the controller.
func NewEvents(ctx context.Context, client kubernetes.Interface, host string) Events {
	broadcaster := record.NewBroadcaster(record.WithContext(ctx), record.WithCorrelatorOptions(record.CorrelatorOptions{
		// The default of 4,096 remembered Events would be most of a sidecar's heap.
		LRUCacheSize: 256,
		// By default the limit is per object, and a run of refusals would crowd out a seal.
		SpamKeyFunc: func(e *corev1.Event) string { return string(e.InvolvedObject.UID) + e.InvolvedObject.Name + e.Reason },
	}))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: client.CoreV1().Events("")})
	return Events{broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: component, Host: host})}
}

// Announce sends an Event to each of its objects.
func (e Events) Announce(event Event) {
	for _, object := range event.Objects() {
		e.recorder.Event(object, event.Type(), string(event.Reason), event.Message)
	}
}

// AnnounceNow is for a command, which would be gone before the background had sent anything.
// An Event that fails is lost, as any may be.
func AnnounceNow(ctx context.Context, client kubernetes.Interface, event Event) {
	now := metav1.Now()
	for _, object := range event.Objects() {
		_, _ = client.CoreV1().Events(object.Namespace).Create(ctx, &corev1.Event{
			ObjectMeta: metav1.ObjectMeta{GenerateName: component + "-"}, InvolvedObject: *object, Source: corev1.EventSource{Component: component},
			Type: event.Type(), Reason: string(event.Reason), Message: event.Message, Count: 1, FirstTimestamp: now, LastTimestamp: now,
		}, metav1.CreateOptions{})
	}
}
