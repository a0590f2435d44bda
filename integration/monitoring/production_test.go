package monitoring

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// logLines takes what a slog handler writes, which is one line at a time.
type logLines struct{ kit.Record[string] }

func (l *logLines) Write(line []byte) (int, error) {
	l.Add(string(line))
	return len(line), nil
}

// fetch returns the status code and the body, or the error.
func fetch(url string) string {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: kit.Patience}
	resp, err := client.Get(url)
	if err != nil {
		return err.Error()
	}
	defer func() { _ = resp.Body.Close() }()
	body, _ := io.ReadAll(resp.Body)
	return fmt.Sprintf("%d %s", resp.StatusCode, body)
}

// This test sets variables, so it is not parallel.
func TestTheProductionExampleServesAndShutsDownInOrder(t *testing.T) {
	c := cluster.Start(t, cluster.Config{})
	endpoint := c.Members[0].Endpoint()
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "ETCDCTL_") {
			t.Setenv(name, "")
		}
	}
	t.Setenv("ETCDCTL_ENDPOINTS", endpoint)
	t.Setenv("ETCDCTL_DIAL_TIMEOUT", "20s")
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	kit.Check(t, err)
	base := "http://" + listener.Addr().String()
	awaitPage := func(path, want string) {
		t.Helper()
		kit.Eventually(t, func() error {
			if page := fetch(base + path); !strings.Contains(page, want) {
				return fmt.Errorf("%s is %s, want %q", path, page, want)
			}
			return nil
		})
	}

	// A slow request uses the client once it is released.
	mux, entered, release := http.NewServeMux(), make(chan struct{}), make(chan struct{})
	mux.HandleFunc("/slow", func(w http.ResponseWriter, r *http.Request) {
		close(entered)
		<-release
		r.URL.Path = "/readyz"
		mux.ServeHTTP(w, r)
	})
	var lines logLines
	ctx, signal := context.WithCancel(t.Context())
	defer signal()
	done, answer := make(chan error, 1), make(chan string, 1)
	keys := kit.Watch(t, c.Admin(), "api/", clientv3.WithPrefix())
	go func() { done <- serve(ctx, slog.New(slog.NewTextHandler(&lines, nil)), mux, listener) }()
	kit.ExpectEvent(t, keys, listener.Addr().String())
	awaitPage("/readyz", "200")
	awaitPage("/metrics", fmt.Sprintf("etcd_client_member_healthy{endpoint=%q} 1", endpoint))

	c.Members[0].Proxy.Refuse()
	c.Members[0].Proxy.Reset()
	lines.Await(t, "warning", func(line string) bool {
		return strings.Contains(line, `level=WARN msg="etcdx: member is unreachable" endpoint=`+endpoint)
	})
	kit.Check(t, c.Members[0].Proxy.Accept())
	lines.Await(t, "news", func(line string) bool {
		return strings.Contains(line, `level=INFO msg="etcdx: member is back" endpoint=`+endpoint)
	})
	lines.Await(t, "stream", func(line string) bool {
		return strings.Contains(line, `msg="etcdx: stream resumed" endpoint=`+endpoint)
	})

	go func() { answer <- fetch(base + "/slow") }()
	kit.Next(t, entered)
	signal()
	for kit.Receive(t, keys).Events[0].Type != clientv3.EventTypeDelete {
	}
	close(release)
	if got := kit.Receive(t, answer); got != "200 " {
		t.Errorf("the request that was running got %q", got)
	}
	kit.Check(t, kit.Receive(t, done))
}

func TestSlogGetsTheLevelsAndFieldsOfZap(t *testing.T) {
	var out strings.Builder
	log := zap.New(slogCore{zap.InfoLevel, slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{Level: slog.LevelDebug}))})
	log.Debug("hidden")
	log.With(zap.Int("n", 1)).Error("failed", zap.Error(errors.New("why")), zap.Error(nil))
	if _, got, _ := strings.Cut(out.String(), " "); got != "level=ERROR msg=failed n=1 error=why\n" {
		t.Errorf("got %q", &out)
	}
}

func TestASecondUserRotatesAPasswordWhereChangingItLocksClientsOut(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	admin := c.Admin()
	cfg := c.AddUser("app", "first", "app/", cluster.ReadWrite)
	put := func(cli *clientv3.Client) error { return kit.ErrOf(cli.Put(kit.Bounded(t), "app/key", "")) }
	old := start(t, cfg)

	cfg.Username, cfg.Password = "app2", "second"
	kit.Check(t, kit.ErrOf(admin.UserAdd(kit.Bounded(t), cfg.Username, cfg.Password)))
	kit.Check(t, kit.ErrOf(admin.UserGrantRole(kit.Bounded(t), cfg.Username, "app")))
	next := start(t, cfg)
	kit.Check(t, errors.Join(put(old), put(next)))
	kit.Check(t, kit.ErrOf(admin.UserDelete(kit.Bounded(t), "app")))
	kit.Check(t, put(next))

	kit.Check(t, kit.ErrOf(admin.UserChangePassword(kit.Bounded(t), cfg.Username, "third")))
	if err := put(next); !errors.Is(err, rpctypes.ErrAuthFailed) {
		t.Errorf("after the password was changed in place: %v", err)
	}
}
