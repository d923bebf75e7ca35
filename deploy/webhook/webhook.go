// Package webhook wraps a driver's pods as they are created, for drivers whose operator would undo an edit.
// Every controller replica serves it, and it needs neither the store nor a leader.
package webhook

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/csi-fence/csi-fence/deploy/inject"
)

const (
	configVersion = 1
	// maxReview is above the API server's own limit on a request.
	maxReview = 8 << 20
)

// config is what the chart writes for the webhook.
type config struct {
	Version int `json:"version"`
	// Drivers are served at /inject/KEY. The chart derives KEY from the settings, so during an upgrade a replica
	// with old settings turns a pod away instead of giving it an old sidecar.
	Drivers map[string]driver `json:"drivers"`
}

// driver is how to wrap the pods that one entry of the MutatingWebhookConfiguration selects.
type driver struct {
	// ServiceAccount is the one that was given the proxy's rights.
	ServiceAccount string         `json:"serviceAccount"`
	Sidecar        inject.Options `json:"sidecar"`
}

func parseConfig(text []byte, checkProxyArgs func([]string) error) (config, error) {
	var c config
	if err := yaml.UnmarshalStrict(text, &c); c.Version > configVersion {
		return config{}, fmt.Errorf("version %d is for a newer csi-fence: use the chart that came with this image", c.Version)
	} else if err != nil {
		return config{}, err
	}
	for key, driver := range c.Drivers {
		if err := errors.Join(driver.Sidecar.Validate(), checkProxyArgs(driver.Sidecar.ProxyArgs)); err != nil {
			return config{}, fmt.Errorf("driver %s: %w", key, err)
		}
	}
	return c, nil
}

func newHandler(config config, log *slog.Logger) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /readyz", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("POST /inject/{key}", func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(io.LimitReader(r.Body, maxReview)).Decode(&review); err != nil || review.Request == nil {
			http.Error(w, "want an AdmissionReview of at most 8 MiB", http.StatusBadRequest)
			return
		}
		response := &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}
		switch patch, err := config.patch(r.PathValue("key"), review.Request.Object.Raw); {
		case errors.Is(err, inject.ErrWindows):
			response.Warnings = []string{"csi-fence left this pod alone: " + err.Error()}
		case err != nil:
			log.Warn("refused a driver's pod", "namespace", review.Request.Namespace, "error", err)
			response.Allowed, response.Result = false, &metav1.Status{Message: "csi-fence cannot wrap this pod: " + err.Error()}
		default:
			response.Patch, response.PatchType = patch, new(admissionv1.PatchTypeJSONPatch)
		}
		w.Header().Set("Content-Type", "application/json")
		if err := json.NewEncoder(w).Encode(admissionv1.AdmissionReview{TypeMeta: review.TypeMeta, Response: response}); err != nil {
			log.Warn("could not answer the API server", "error", err)
		}
	})
	return mux
}

func (c config) patch(key string, podJSON []byte) ([]byte, error) {
	driver, ok := c.Drivers[key]
	if !ok {
		return nil, errors.New("this controller replica has other settings than the chart: try again once its rollout is done")
	}
	var pod corev1.Pod
	if err := json.Unmarshal(podJSON, &pod); err != nil {
		return nil, err
	}
	patch, err := inject.Patch(podJSON, driver.Sidecar)
	if account := cmp.Or(pod.Spec.ServiceAccountName, "default"); err == nil && account != driver.ServiceAccount {
		return nil, fmt.Errorf("it runs as service account %q, but the proxy's rights went to %q: correct drivers[].serviceAccount in the chart",
			account, driver.ServiceAccount)
	}
	return patch, err
}
