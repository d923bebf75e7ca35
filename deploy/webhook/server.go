package webhook

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

const (
	// name is that of the webhook's Service, Secret and MutatingWebhookConfiguration, all of which the chart makes.
	name = "csi-fence-webhook"

	syncInterval  = 5 * time.Second
	retryInterval = time.Second
	timeout       = 10 * time.Second
)

// Server serves the webhook and keeps its certificate, which all replicas share.
type Server struct {
	config    config
	client    kubernetes.Interface
	namespace string
	log       *slog.Logger

	certificate atomic.Pointer[tls.Certificate]
}

// New returns a server for the settings, in YAML or JSON, that the chart wrote into its namespace.
// checkProxyArgs vets the further flags of each sidecar.
func New(settings []byte, checkProxyArgs func([]string) error, client kubernetes.Interface, namespace string, log *slog.Logger) (*Server, error) {
	config, err := parseConfig(settings, checkProxyArgs)
	if err != nil {
		return nil, err
	}
	return &Server{config: config, client: client, namespace: namespace, log: log}, nil
}

// Serve returns when ctx ends. It answers nobody, probes included, until the API server has been told to trust it.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	server := &http.Server{
		Handler:     newHandler(s.config, s.log),
		ReadTimeout: timeout,
		IdleTimeout: time.Minute,
		ErrorLog:    slog.NewLogLogger(s.log.Handler(), slog.LevelDebug),
		TLSConfig: &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			return s.certificate.Load(), nil
		}},
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		if err := server.ServeTLS(listener, "", ""); !errors.Is(err, http.ErrServerClosed) {
			return fmt.Errorf("serve the webhook: %w", err)
		}
		return nil
	})
	group.Go(func() error {
		s.keepCertificate(ctx)
		drain, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
		defer cancel()
		return server.Shutdown(drain)
	})
	return group.Wait()
}

func (s *Server) keepCertificate(ctx context.Context) {
	for ctx.Err() == nil {
		pause := syncInterval
		if err := s.sync(ctx); err != nil && ctx.Err() == nil {
			pause = retryInterval
			// A conflict is another replica doing the same.
			if !apierrors.IsConflict(err) {
				s.log.Warn("cannot bring the webhook's certificate up to date", "error", err)
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

// sync stores a certificate, has the API server trust it, and only then serves it.
func (s *Server) sync(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// Read before the Secret, so that the update fails if another replica has since published a newer bundle.
	configurations := s.client.AdmissionregistrationV1().MutatingWebhookConfigurations()
	configuration, err := configurations.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	current, err := s.storedCredentials(ctx)
	if err != nil {
		return err
	}
	stale := false
	for i := range configuration.Webhooks {
		bundle := &configuration.Webhooks[i].ClientConfig.CABundle
		stale = stale || !bytes.Equal(*bundle, current.bundle())
		*bundle = current.bundle()
	}
	if stale {
		if _, err := configurations.Update(ctx, configuration, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	pair, err := current.keyPair()
	if err == nil {
		s.certificate.Store(&pair)
	}
	return err
}

func (s *Server) storedCredentials(ctx context.Context) (credentials, error) {
	secrets := s.client.CoreV1().Secrets(s.namespace)
	secret, err := secrets.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	host, now := name+"."+s.namespace+".svc", time.Now()
	if credentials(secret.Data).goodFor(host, now) {
		return secret.Data, nil
	}
	if secret.Data, err = credentials(secret.Data).renewed(host, now); err != nil {
		return nil, err
	}
	if _, err := secrets.Update(ctx, secret, metav1.UpdateOptions{}); err != nil {
		return nil, err
	}
	s.log.Info("made a new certificate for the webhook")
	return secret.Data, nil
}
