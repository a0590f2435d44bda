package etcdx_test

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// startProxy returns the address of an HTTP proxy that opens no tunnel.
func startProxy(t *testing.T, answer http.HandlerFunc) string {
	proxy := httptest.NewServer(answer)
	t.Cleanup(proxy.Close)
	return proxy.Listener.Addr().String()
}

func closedProxy(*testing.T) string {
	proxy := httptest.NewServer(nil)
	defer proxy.Close()
	return proxy.Listener.Addr().String()
}

// Go never sends a loopback address through a proxy, so the endpoints are names.
func behindProxy() clientv3.Config {
	return clientv3.Config{Endpoints: []string{"etcd-0.invalid:2379", "http://etcd-1.invalid:2379"}, DialTimeout: time.Second, Logger: zap.NewNop()}
}

func TestAFailureOfTheProxyIsNotBlamedOnEtcd(t *testing.T) {
	for name, tt := range map[string]struct {
		start func(*testing.T) string
		cause string
	}{
		"down":    {closedProxy, "connection refused"},
		"unknown": {func(*testing.T) string { return "proxy.invalid:3128" }, ""},
		"refusing": {func(t *testing.T) string {
			return startProxy(t, func(w http.ResponseWriter, _ *http.Request) {
				http.Error(w, "x509: hunter2 is not allowed", http.StatusForbidden)
			})
		}, "the proxy refused the tunnel (403 Forbidden)"},
		"rude": {func(t *testing.T) string {
			return startProxy(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
		}, "the proxy did not open a tunnel"},
		"silent": {func(t *testing.T) string {
			return startProxy(t, func(http.ResponseWriter, *http.Request) { <-t.Context().Done() })
		}, "no answer"},
	} {
		t.Run(name, func(t *testing.T) {
			if !etcdtest.Alone(t) {
				return
			}
			proxy := tt.start(t)
			etcdtest.UseProxy(t, "http://me:hunter2@"+proxy)

			err := mustFailNew(t, behindProxy())
			if _, ok := errors.AsType[*etcdx.DialError](err); !ok || etcdx.Classify(err) != etcdx.ClassUnavailable {
				t.Errorf("got a %T of the class %v", err, etcdx.Classify(err))
			}
			lines := strings.Split(err.Error(), "\n  ")[1:]
			for _, ep := range etcdx.Diagnose(t.Context(), behindProxy()).Endpoints {
				lines = append(lines, ep.Endpoint+": "+stageWords(ep))
				if marks := stageMarks(ep); marks != "-!----" {
					t.Errorf("%s has the stages %s", ep.Endpoint, marks)
				}
			}
			if len(lines) != 4 {
				t.Fatalf("want each endpoint from New and from Diagnose, got %q", lines)
			}
			for i, line := range lines {
				for _, want := range []string{behindProxy().Endpoints[i%2], tt.cause, "proxy " + proxy, "HTTPS_PROXY", "NO_PROXY"} {
					if !strings.Contains(line, want) {
						t.Errorf("%q is not in: %s", want, line)
					}
				}
				for _, banned := range []string{"hunter2", "etcd is running", "peer port"} {
					if strings.Contains(line, banned) {
						t.Errorf("%q is in: %s", banned, line)
					}
				}
			}
		})
	}
}

func TestAProxyThatIsNotUsedIsNotBlamed(t *testing.T) {
	if !etcdtest.Alone(t) {
		return
	}
	etcdtest.UseProxy(t, "http://"+closedProxy(t))
	t.Setenv("NO_PROXY", "exempt.invalid")
	exempt, ownDialer, noProxy := behindProxy(), behindProxy(), behindProxy()
	exempt.Endpoints = []string{"exempt.invalid:2379"}
	ownDialer.DialOptions = dialOnly(refuseDial).DialOptions
	noProxy.DialOptions = []grpc.DialOption{grpc.WithNoProxy()}
	for _, cfg := range []clientv3.Config{exempt, ownDialer, noProxy} {
		if err := mustFailNew(t, cfg); strings.Contains(err.Error(), "PROXY") {
			t.Error(err)
		}
	}
}
