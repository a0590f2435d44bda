package balancer

import (
	"fmt"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
)

// DialOptions returns the options that install the balancer. The first
// connection that is made with them is p's. Any later one, such as clientv3
// makes for a call to a named endpoint, only gets its failures explained.
func (p *Pool) DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithDisableServiceConfig(), // clientv3's resolver names round_robin
		grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig":[{%q:{"pool":%d}}]}`, policyName, p.id)),
	}
}

// ShortBackoff returns the option with which a member is back in use within 2 s
// of its return. gRPC's own backoff grows to 120 s.
func ShortBackoff() grpc.DialOption {
	return grpc.WithConnectParams(grpc.ConnectParams{
		Backoff: backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 1500 * time.Millisecond},
		// This is gRPC's default, which the option would otherwise clear.
		MinConnectTimeout: 20 * time.Second,
	})
}

// ChoosesPolicy reports whether opts include grpc.WithDisableServiceConfig, which
// is how a program overrules clientv3's choice of balancer. Options are
// opaque, so it tries them on a connection that has no address.
func ChoosesPolicy(opts []grpc.DialOption) bool {
	if len(opts) == 0 {
		return false
	}
	var disabled atomic.Bool
	r := manual.NewBuilderWithScheme(policyName)
	r.BuildCallback = func(_ resolver.Target, _ resolver.ClientConn, o resolver.BuildOptions) {
		disabled.Store(o.DisableServiceConfig)
	}
	own := []grpc.DialOption{grpc.WithResolvers(r), grpc.WithNoProxy(), grpc.WithTransportCredentials(credentials.NewTLS(nil))}
	conn, err := grpc.NewClient(policyName+":///", append(own, opts...)...)
	if err != nil {
		return true // so that clientv3 meets the same error, and reports it
	}
	conn.Connect()
	_ = conn.Close()
	return disabled.Load()
}
