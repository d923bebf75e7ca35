package etcd

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"k8s.io/client-go/util/connrotation"
)

const dialTimeout = 3 * time.Second

// Config says where etcd is and how to sign in.
type Config struct {
	Endpoints []string
	Prefix    string
	// TLS is nil for plain text.
	TLS                *tls.Config
	Username, Password string
}

// New returns a store on etcd. It contacts nothing yet: a proxy must start while etcd is away.
func New(config Config) (*Store, error) {
	if len(config.Endpoints) == 0 {
		return nil, errors.New("the etcd store needs at least one endpoint")
	}
	c := &connection{dialer: connrotation.NewDialer(new(net.Dialer).DialContext)}
	c.watches, c.endWatches = context.WithCancel(context.Background())
	c.config = clientv3.Config{
		Endpoints: config.Endpoints, TLS: config.TLS, Username: config.Username, Password: config.Password,
		DialTimeout: dialTimeout, DialKeepAliveTime: 30 * time.Second, DialKeepAliveTimeout: 10 * time.Second,
		Logger: zap.NewNop(),
		DialOptions: []grpc.DialOption{
			grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
				return c.dialer.DialContext(ctx, "tcp", address)
			}),
			// gRPC's own back-off grows to two minutes, far longer than a promise lasts.
			grpc.WithConnectParams(grpc.ConnectParams{
				Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 2, Jitter: 0.2, MaxDelay: 500 * time.Millisecond},
				MinConnectTimeout: dialTimeout,
			}),
		},
	}
	return &Store{keys: keyspace(strings.TrimSuffix(config.Prefix, "/") + "/"), connection: c}, nil
}

// connection makes the client on first use, because making one signs in.
type connection struct {
	config clientv3.Config
	dialer *connrotation.Dialer

	mu         sync.Mutex
	attempt    *attempt
	watches    context.Context
	endWatches context.CancelFunc
}

type attempt struct {
	done   chan struct{}
	client *clientv3.Client
	err    error
}

func (c *connection) client(ctx context.Context) (*clientv3.Client, error) {
	c.mu.Lock()
	if c.attempt == nil {
		c.attempt = &attempt{done: make(chan struct{})}
		go c.signIn(c.attempt)
	}
	current := c.attempt
	c.mu.Unlock()
	select {
	case <-current.done:
		return current.client, current.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (c *connection) signIn(a *attempt) {
	defer close(a.done)
	if a.client, a.err = clientv3.New(c.config); a.err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.attempt = nil
	}
}

func (c *connection) untilRedial(ctx context.Context) (context.Context, context.CancelFunc) {
	c.mu.Lock()
	defer c.mu.Unlock()
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(c.watches, cancel)
	return ctx, func() { stop(); cancel() }
}

// redial ends the watches too: the client would resume them at a revision that a restored etcd has not reached.
func (c *connection) redial() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.endWatches()
	c.watches, c.endWatches = context.WithCancel(context.Background())
	c.dialer.CloseAll()
}

func (c *connection) close() error {
	c.mu.Lock()
	last := c.attempt
	c.mu.Unlock()
	if last == nil {
		return nil
	}
	if <-last.done; last.client == nil {
		return nil
	}
	return last.client.Close()
}
