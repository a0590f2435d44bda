package monitoring

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// quorumError checks that err is a QuorumError for a deadline, and that every form
// of it gets the same answers.
func quorumError(t *testing.T, err error) *etcdx.QuorumError {
	t.Helper()
	e, ok := errors.AsType[*etcdx.QuorumError](err)
	if !ok || !errors.Is(err, context.DeadlineExceeded) || status.Code(err) != codes.Unavailable {
		t.Fatalf("got %T with the code %v: %v", err, status.Code(err), err)
	}
	wrapped := fmt.Errorf("saving: %w", err)
	for _, form := range []error{err, wrapped, errors.New(wrapped.Error()), errors.Join(err, err), status.Convert(err).Err()} {
		if etcdx.Classify(form) != etcdx.ClassUnavailable || etcdx.StatusOf(form).Code() != codes.Unavailable ||
			!etcdx.IsTransient(form) || etcdx.MaybeApplied(form) != etcdx.MaybeApplied(err) {
			t.Errorf("as %T it has the class %v, the code %v, and MaybeApplied %t: %v",
				form, etcdx.Classify(form), etcdx.StatusOf(form).Code(), etcdx.MaybeApplied(form), form)
		}
	}
	return e
}

func TestTwoOfThreeDead(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3, Auth: true})
	root := kit.Through(c.ClientConfig(), c.Members...)
	nobody := root
	nobody.Username, nobody.Password = "nobody", "has-no-role"
	kit.Check(t, kit.ErrOf(c.Admin().UserAdd(kit.Bounded(t), nobody.Username, nobody.Password)))
	c.MoveLeader(c.Members[2])

	var events kit.Record[etcdx.Event]
	blocked := make(chan struct{})
	defer close(blocked)
	writer := start(t, root, etcdx.WithDeadlineCauses(), etcdx.WithObserver(func(etcdx.Event) { <-blocked }))
	checkers := map[string]*clientv3.Client{
		"etcdx":     start(t, nobody, etcdx.WithObserver(events.Add)),
		"no health": start(t, nobody, etcdx.WithHealthInterval(0)),
		"clientv3":  kit.Clientv3.Start(t, nobody),
	}
	cli := checkers["etcdx"]
	allReady := func(when string) {
		t.Helper()
		for name, cli := range checkers {
			if err := etcdx.CheckQuorum(kit.Bounded(t), cli); err != nil {
				t.Fatalf("%s, %s: %v", name, when, err)
			}
		}
	}

	allReady("with all up")
	if _, err := cli.Get(kit.Bounded(t), "\x00"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		t.Fatalf("the user may read: %v", err)
	}
	kit.AwaitStates(t, cli, etcdx.MemberHealthy, etcdx.MemberHealthy, etcdx.MemberHealthy)
	c.Members[0].Kill()
	allReady("with one dead")

	// The leader does not know at first, and must not pass for ready meanwhile.
	c.Members[1].Kill()
	failures := make(chan error)
	for _, cli := range checkers {
		go func() { failures <- etcdx.CheckQuorum(kit.Within(t, kit.Brief), cli) }()
	}
	for range checkers {
		_ = quorumError(t, <-failures)
	}

	lines := regexp.MustCompile(fmt.Sprintf(`^etcdx: no member of etcd is known to have a quorum: context deadline exceeded
  %s: connection refused; check that etcd is running and listens for clients there
  %s: connection refused; check that etcd is running and listens for clients there
  %s: has had no leader for \d+ s$`, root.Endpoints[0], root.Endpoints[1], root.Endpoints[2]))
	for name, cli := range checkers {
		kit.Eventually(t, func() error {
			err := quorumError(t, etcdx.CheckQuorum(kit.Within(t, kit.Brief/8), cli))
			if name == "etcdx" && !lines.MatchString(err.Error()) || !strings.Contains(err.Error(), "no leader") {
				return fmt.Errorf("%s: %w", name, err)
			}
			return nil
		})
	}
	if m := etcdx.Members(cli); !errors.Is(m[0].Err, syscall.ECONNREFUSED) || !errors.Is(m[2].Err, rpctypes.ErrNoLeader) {
		t.Errorf("the members are %v", m)
	}

	kit.AwaitStates(t, writer, etcdx.MemberUnreachable, etcdx.MemberUnreachable, etcdx.MemberNoLeader)
	_ = quorumError(t, kit.ErrOf(writer.Get(kit.Within(t, kit.Brief/4), "held")))
	if err := quorumError(t, kit.ErrOf(writer.Put(kit.Within(t, kit.Brief/4), "held", "value"))); etcdx.MaybeApplied(err) {
		t.Errorf("a write that was held may have been applied: %v", err)
	}
	if _, err := cli.Put(kit.Within(t, kit.Brief/4), "held", "value"); err != context.DeadlineExceeded { //nolint:errorlint // Identity is what is tested.
		t.Errorf("without the option: got %v, want the bare error", err)
	}

	c.Restart(c.Members[0])
	allReady("with one back")
	resp, err := writer.Get(kit.Bounded(t), "held")
	kit.Check(t, err)
	if resp.Count != 0 {
		t.Error("the write that was held has been applied")
	}

	kit.AwaitStates(t, cli, etcdx.MemberHealthy, etcdx.MemberUnreachable, etcdx.MemberHealthy)
	histories := []string{`healthy .*unreachable .*healthy $`, `healthy .*unreachable $`, `healthy .*no_leader .*healthy $`}
	kit.Eventually(t, func() error {
		states := make(map[string]string)
		for _, e := range events.All() {
			if e.Kind == etcdx.EventMemberChanged {
				states[e.Endpoint] += e.State.String() + " "
			}
		}
		for i, history := range histories {
			if !regexp.MustCompile(history).MatchString(states[root.Endpoints[i]]) {
				return fmt.Errorf("member %d went through %s", i, states[root.Endpoints[i]])
			}
		}
		return nil
	})
}
