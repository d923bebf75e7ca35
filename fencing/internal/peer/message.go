// Package peer carries the two messages between a node and its witnesses, over UDP. It decides nothing.
//
// Each pair of proxies shares a key, which they derive from the X25519 keys in their records. docs/security.md has the threats.
package peer

import (
	"crypto/ecdh"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"errors"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// Kind is what a message says.
type Kind uint8

// The kinds. A witness that will not vouch sends nothing.
const (
	Ask Kind = iota + 1
	Vouch
)

// Message is a node's request, or a witness's answer, which repeats the rest of the request.
type Message struct {
	Kind Kind
	// Beat is the node's last acknowledged heartbeat.
	Beat int64
	// Sent is when the node asked, on its own clock, in the run of its proxy that has this number.
	// A vouch counts from then, so one that is replayed gains nothing.
	Run  uint64
	Sent rules.Instant
}

const version = 1

type publicKey = [32]byte

// body is followed by its HMAC-SHA256. It names the sender, so that a message cannot be turned back on it.
type body struct {
	Version uint8
	From    publicKey
	Message
}

// size is that of every datagram. An answer is no larger than its request, so the port amplifies nothing.
var size = binary.Size(body{}) + sha256.Size

var (
	errMalformed = errors.New("it is not a message of this version")
	errStranger  = errors.New("its sender is not a witness of this node, and this node is not its witness")
	errForged    = errors.New("it was not made with its sender's key")
)

// sharedKey is the same for both ends.
func sharedKey(own *ecdh.PrivateKey, other lease.PeerKey) (public publicKey, shared []byte, err error) {
	raw, err := base64.StdEncoding.DecodeString(string(other))
	if err != nil {
		return public, nil, err
	}
	remote, err := ecdh.X25519().NewPublicKey(raw)
	if err != nil {
		return public, nil, err
	}
	secret, err := own.ECDH(remote)
	if err != nil {
		return public, nil, err
	}
	shared, err = hkdf.Key(sha256.New, secret, nil, "csi-fence witness 1", sha256.Size)
	return publicKey(raw), shared, err
}

func seal(from publicKey, m Message, shared []byte) []byte {
	data, _ := binary.Append(make([]byte, 0, size), binary.BigEndian, body{version, from, m}) // Its fields have fixed sizes.
	mac := hmac.New(sha256.New, shared)
	mac.Write(data)
	return mac.Sum(data)
}

// open looks the sender up before it computes anything.
func open(data []byte, known map[publicKey]*contact) (*contact, Message, error) {
	var b body
	if _, err := binary.Decode(data, binary.BigEndian, &b); err != nil || len(data) != size || b.Version != version || b.Kind != Ask && b.Kind != Vouch {
		return nil, Message{}, errMalformed
	}
	sender := known[b.From]
	switch {
	case sender == nil:
		return nil, Message{}, errStranger
	case !hmac.Equal(seal(b.From, b.Message, sender.shared), data):
		return nil, Message{}, errForged
	default:
		return sender, b.Message, nil
	}
}
