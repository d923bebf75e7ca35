package webhook

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

const (
	year        = 365 * 24 * time.Hour
	lifetime    = 10 * year
	renewBefore = year
	// previousKey keeps the last certificate trusted while some replica may still serve it.
	previousKey = "previous.crt"
)

// credentials are the data of the webhook's Secret: a certificate that is its own authority, and its key.
type credentials map[string][]byte

func (c credentials) keyPair() (tls.Certificate, error) {
	return tls.X509KeyPair(c[corev1.TLSCertKey], c[corev1.TLSPrivateKeyKey])
}

func (c credentials) bundle() []byte { return slices.Concat(c[corev1.TLSCertKey], c[previousKey]) }

func (c credentials) goodFor(host string, now time.Time) bool {
	pair, err := c.keyPair()
	return err == nil && pair.Leaf.VerifyHostname(host) == nil && now.Add(renewBefore).Before(pair.Leaf.NotAfter)
}

func (c credentials) renewed(host string, now time.Time) (credentials, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		DNSNames: []string{host},
		// The API server's clock may be behind.
		NotBefore:   now.Add(-24 * time.Hour),
		NotAfter:    now.Add(lifetime),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	template.Subject.CommonName = "csi-fence webhook"
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	if err != nil {
		return nil, err
	}
	next := credentials{
		corev1.TLSCertKey:       pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: der}),
		corev1.TLSPrivateKeyKey: keyPEM,
	}
	if _, err := c.keyPair(); err == nil {
		next[previousKey] = c[corev1.TLSCertKey]
	}
	return next, nil
}
