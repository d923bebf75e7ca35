package leasetest

import (
	"errors"
	"net"
	"syscall"
	"testing"
)

func TestAReservedAddressGoesToNobodyElse(t *testing.T) {
	reserved := map[string]bool{}
	for range 200 {
		reserved[ReserveAddress(t)] = true
	}
	// The kernel picks among some 7,000 ports, so it would soon meet one that is not held.
	for range 2000 {
		listener := listen(t)
		must(t, listener.Close())
		if address := listener.Addr().String(); reserved[address] {
			t.Fatalf("%s was reserved, and went to another listener", address)
		}
	}
}

func TestAServerCanComeAndGoAtAReservedAddress(t *testing.T) {
	address := ReserveAddress(t)
	for range 2 {
		if _, err := net.Dial("tcp", address); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatalf("with no server, dialling gave %v, want a refusal", err)
		}
		server, err := net.Listen("tcp", address)
		must(t, err)
		client, err := net.Dial("tcp", address)
		must(t, err)
		must(t, errors.Join(client.Close(), server.Close()))
	}
}
