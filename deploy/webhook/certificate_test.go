package webhook

import (
	"crypto/x509"
	"testing"
	"time"
)

func TestACertificateIsRenewedEarlyAndTheOldOneStaysTrusted(t *testing.T) {
	const host = "csi-fence-webhook.fence.svc"
	now := time.Now()
	late := now.Add(lifetime - renewBefore/2)
	first, err := credentials(nil).renewed(host, now)
	if err != nil {
		t.Fatal(err)
	}
	if !first.goodFor(host, now) || first.goodFor(host, late) || first.goodFor("other.svc", now) {
		t.Error("want a certificate that is good for its own host, until its last year")
	}
	second, err := first.renewed(host, late)
	if err != nil {
		t.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(second.bundle())
	for _, served := range []credentials{first, second} {
		pair, err := served.keyPair()
		if err == nil {
			_, err = pair.Leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: roots, CurrentTime: late})
		}
		if err != nil {
			t.Error(err)
		}
	}
}
