package etcdx_test

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"unicode"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

var errProposalDropped = status.Error(codes.Unknown, "raft proposal dropped")

type recordedEvents struct {
	mu     sync.Mutex
	events []etcdx.Event
}

func (r *recordedEvents) add(e etcdx.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, e)
}

// await returns the events of a kind, once there are at least n.
func (r *recordedEvents) await(t *testing.T, kind etcdx.EventKind, n int) (found []etcdx.Event) {
	t.Helper()
	etcdtest.Until(t, fmt.Sprintf("there are %d events of the kind %v", n, kind), func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		found = slices.DeleteFunc(slices.Clone(r.events), func(e etcdx.Event) bool { return e.Kind != kind })
		return len(found) >= n
	})
	return found
}

func TestAnObserverThatBlocksHoldsNothingUpAndIsToldOfDrops(t *testing.T) {
	t.Parallel()
	// Each write is sent twice, which is one event.
	const writes = 1100
	var refused sync.Map
	server := etcdtest.Start(t, func(method string, nth int, stream grpc.ServerStream) error {
		var req pb.PutRequest
		if err := stream.RecvMsg(&req); err != nil {
			return err
		}
		if _, again := refused.LoadOrStore(string(req.Key), true); !again {
			return errProposalDropped
		}
		return etcdtest.Succeed(method, nth, stream)
	})
	var events recordedEvents
	gate := make(chan struct{})
	cli := mustNew(t, server.Config(), etcdx.WithObserver(func(e etcdx.Event) { <-gate; events.add(e) }))

	var wg sync.WaitGroup
	for first := range 50 {
		wg.Go(func() {
			for i := first; i < writes; i += 50 {
				if _, err := cli.Put(etcdtest.Context(t, etcdtest.Ample), fmt.Sprint(i), ""); err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	_ = cli.Close()

	close(gate)
	var dropped int
	if _, err := fmt.Sscanf(events.await(t, etcdx.EventsDropped, 1)[0].Err.Error(), "etcdx: %d events were dropped", &dropped); err != nil {
		t.Fatal(err)
	}
	if got := len(events.await(t, etcdx.EventCallRetried, 1)); got >= writes || got+dropped < writes {
		t.Errorf("%d retries gave %d events, and %d were dropped", writes, got, dropped)
	}
}

func TestTheObserverAndTheLogHearOfTheSameRetriesInOrder(t *testing.T) {
	t.Parallel()
	server := etcdtest.Start(t, etcdtest.FailFirst(1, errProposalDropped))
	cfg := server.Config()
	logs := recordLogs(&cfg)
	var events recordedEvents
	cli, ctx := mustNew(t, cfg, etcdx.WithObserver(events.add)), etcdtest.Context(t, etcdtest.Ample)
	_, putErr := cli.Put(ctx, "key", "value")
	_, deleteErr := cli.Delete(ctx, "key")
	if err := errors.Join(putErr, deleteErr); err != nil {
		t.Fatal(err)
	}

	const message = "etcdx: sending a call again"
	etcdtest.Until(t, "the log has both retries", func() bool { return logs.FilterMessage(message).Len() >= 2 })
	retries, lines := events.await(t, etcdx.EventCallRetried, 2), logs.FilterMessage(message).All()
	if len(retries) != 2 || len(lines) != 2 {
		t.Fatalf("got the events %v and the lines %v", retries, lines)
	}
	for i, method := range []string{putMethod, "/etcdserverpb.KV/DeleteRange"} {
		e, line := retries[i], lines[i].ContextMap()
		if e.Method != method || e.Endpoint != server.Addr || !etcdx.IsLeaderChange(e.Err) ||
			line["method"] != method || line["endpoint"] != server.Addr || line["error"] != e.Err.Error() {
			t.Errorf("retry %d is %+v, and in the log %v", i, e, line)
		}
	}
}

func TestANilObserverIsNone(t *testing.T) {
	t.Parallel()
	cli := mustNew(t, etcdtest.Start(t, etcdtest.FailFirst(1, errProposalDropped)).Config(), etcdx.WithObserver(nil))
	if _, err := cli.Put(etcdtest.Context(t, etcdtest.Ample), "key", "value"); err != nil {
		t.Error(err)
	}
}

// This counts all goroutines' allocations, so it must not be parallel.
func TestACallAllocatesNothingForEvents(t *testing.T) {
	cfg := etcdtest.Start(t, etcdtest.Succeed).Config()
	answering(&cfg, putMethod, func() error { return nil }) // so that gRPC and the server do not count
	ctx := etcdtest.Context(t, etcdtest.Ample)
	allocations := func(cli *clientv3.Client) float64 {
		// The fewest count, since probes add some, and under -race so does sync.Pool.
		fewest := math.Inf(1)
		for range 200 {
			fewest = min(fewest, testing.AllocsPerRun(1, func() { _, _ = cli.Put(ctx, "key", "value") }))
		}
		return fewest
	}
	// The record of the call is one, and gRPC takes one to chain etcdx's interceptor.
	limit := allocations(mustNewClientv3(t, cfg)) + 2
	for name, opt := range map[string]etcdx.Option{"no observer": nil, "an observer": etcdx.WithObserver(func(etcdx.Event) {})} {
		if got := allocations(mustNew(t, cfg, opt)); got > limit {
			t.Errorf("with %s a Put allocates %v times, want at most %v", name, got, limit)
		}
	}
}

// reportsOf returns all that a client with this password says about a gateway,
// which issues a token and then fails each KV call with this message.
// The first error is that of a call.
func reportsOf(t *testing.T, password, message string) (errs []error, lines []string) {
	t.Helper()
	server := etcdtest.Start(t, func(_ string, _ int, stream grpc.ServerStream) error {
		return stream.SendMsg(&pb.AuthenticateResponse{Header: &pb.ResponseHeader{}, Token: issuedToken})
	}, refusingKV(status.Error(codes.Unavailable, message)))
	cfg := loginConfig(server)
	cfg.Password, cfg.MaxUnaryRetries = password, 2
	logs := recordLogs(&cfg)
	var events recordedEvents
	cli := mustNew(t, cfg, etcdx.WithObserver(events.add))

	_, err := cli.Txn(etcdtest.Context(t, etcdtest.Ample)).Then(clientv3.OpGet("key")).Commit()
	errs = append(errs, err, events.await(t, etcdx.EventCallRetried, 1)[0].Err)
	var failed *etcdx.QuorumError
	etcdtest.Until(t, "the member is unresponsive with the gateway's error", func() bool {
		failed = quorumErrorWith(t, cli, "rpc error")
		return failed.Members[0].State == etcdx.MemberUnresponsive
	})
	errs = append(errs, failed.Members[0].Err, errors.New(strings.TrimPrefix(failed.Error(), quorumHeading+": context deadline exceeded\n")))
	for _, e := range events.await(t, etcdx.EventMemberChanged, 1) {
		if e.Err != nil && status.Code(e.Err) == codes.Unavailable {
			errs = append(errs, e.Err)
		}
	}
	return errs, logs.own()
}

func TestSecretsThatAGatewayRepeatsAreHidden(t *testing.T) {
	t.Parallel()
	for _, password := range []string{"root", "hunter2", `back\slash"d`, "correct horse battery staple"} {
		t.Run(password, func(t *testing.T) {
			t.Parallel()
			errs, lines := reportsOf(t, password,
				fmt.Sprintf("a bad gateway: password %s, %q, token=%s", password, password, issuedToken))
			const want = `a bad gateway: password xxxxx, "xxxxx", token=xxxxx`
			for _, err := range errs {
				if got := answersFor(err); got.class != "unavailable" || got.code != codes.Unavailable {
					t.Errorf("%v: got %v", err, got)
				}
				for ; err != nil; err = errors.Unwrap(err) {
					lines = append(lines, err.Error(), status.Convert(err).Message())
				}
			}
			for _, line := range lines {
				if strings.Contains(line, "a bad gateway") != strings.Contains(line, want) {
					t.Errorf("got %s", line)
				}
			}
			if got := status.Convert(errs[0]); got.Code() != codes.Unavailable || got.Message() != want {
				t.Errorf("the call's status is %v", got)
			}
		})
	}
}

func TestAPasswordThatAGatewayRepeatsIsNotInNewsError(t *testing.T) {
	t.Parallel()
	cfg := loginConfig(etcdtest.Start(t, etcdtest.FailAlways(status.Error(codes.PermissionDenied, "refused app/secret"))))
	for _, opt := range []etcdx.Option{nil, etcdx.WithPlainErrors()} {
		err := mustFailNew(t, cfg, opt)
		checkText(t, err, "rpc error: code = PermissionDenied desc = refused app/xxxxx")
		if !errors.Is(err, status.Error(codes.PermissionDenied, "refused app/secret")) || status.Code(err) != codes.PermissionDenied {
			t.Errorf("%v no longer matches, or has the code %v", err, status.Code(err))
		}
	}
}

func TestAPasswordThatIsAnOrdinaryWordChangesNoMessage(t *testing.T) {
	t.Parallel()
	for _, password := range []string{"a", "etcd", "leader", "connection"} {
		t.Run(password, func(t *testing.T) {
			t.Parallel()
			server := etcdtest.Start(t, etcdtest.Succeed, refusingKV(rpctypes.ErrGRPCNoLeader))
			cfg := loginConfig(server)
			cfg.Password = password
			cli := mustNew(t, cfg)
			_, err := cli.Put(clientv3.WithRequireLeader(etcdtest.Context(t, etcdtest.Ample)), "key", "value")
			checkText(t, err, rpctypes.ErrNoLeader.Error())
			if m := awaitState(t, cli, etcdx.MemberNoLeader); !errors.Is(m.Err, rpctypes.ErrNoLeader) {
				t.Errorf("got %v", m.Err)
			}

			server.Stop()
			if m := quorumErrorWith(t, cli, refusedText).Members[0]; !errors.Is(m.Err, syscall.ECONNREFUSED) {
				t.Errorf("%v does not match its cause", m.Err)
			}
		})
	}
}

func TestAServersTextIsEscapedAndBounded(t *testing.T) {
	t.Parallel()
	errs, lines := reportsOf(t, "secret", "\x1b[2Jall\nis well\u202e"+strings.Repeat("!", 5000))
	for _, err := range errs[1:] { // a call's own error keeps the server's text
		if lines = append(lines, err.Error()); !strings.Contains(err.Error(), `\x1b[2Jall\nis well\u202e!`) {
			t.Errorf("got %.200q", err)
		}
	}
	for _, line := range lines {
		if len(line) > 1500 || strings.ContainsFunc(line, func(r rune) bool { return !unicode.IsPrint(r) }) {
			t.Errorf("got %d bytes: %.200q", len(line), line)
		}
	}
}

func TestAnEndpointIsEscapedInMembersAndEvents(t *testing.T) {
	t.Parallel()
	var events recordedEvents
	cli := mustNew(t, dialOnly(refuseDial, "down\u202e:2379"), etcdx.WithObserver(events.add))
	const want = `down\u202e:2379`
	m := quorumErrorWith(t, cli, want+": "+refusedText).Members[0]
	if e := events.await(t, etcdx.EventMemberChanged, 1)[0]; m.Endpoint != want || e.Endpoint != want {
		t.Errorf("got %q and %q", m.Endpoint, e.Endpoint)
	}
}
