package leasetest

import (
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"
)

// ReserveAddress returns a loopback HOST:PORT that the kernel gives to nobody else until the test ends.
// It refuses connections until a Go program listens on it, and again once that has stopped.
func ReserveAddress(t testing.TB) string {
	t.Helper()
	// Linux lets a listener share the port of a socket that is only bound, if both set SO_REUSEADDR.
	holder, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	must(t, err)
	unix.CloseOnExec(holder)
	t.Cleanup(func() { must(t, unix.Close(holder)) })
	must(t, unix.SetsockoptInt(holder, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	loopback := netip.MustParseAddr("127.0.0.1")
	must(t, unix.Bind(holder, &unix.SockaddrInet4{Addr: loopback.As4()}))
	bound, err := unix.Getsockname(holder)
	must(t, err)
	return netip.AddrPortFrom(loopback, uint16(bound.(*unix.SockaddrInet4).Port)).String()
}

func listen(t testing.TB) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	return listener
}
