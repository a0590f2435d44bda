package transport

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/errclass"
)

var faults = map[string]func(*member){"frozen": freeze, "stuck": stick, "leaderless": loseLeader}

func TestReadsMoveOffABadMemberAndReturnWhenItRecovers(t *testing.T) {
	for name, fault := range faults {
		for kind, read := range map[string]op{"Get": get, "Txn": readTxn} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				withRig(t, "abc", func(r *rig) {
					r.expectLoad(read, time.Second, "abc")
					r.set("a", fault)
					r.expectLoad(read, 10*time.Second, "bc")
					r.set("a", heal)
					r.load(read, 5*time.Second)
					r.expectLoad(read, time.Second, "abc")

					bad := "unresponsive"
					if name == "leaderless" {
						bad = "no_leader"
					}
					if got, want := r.states("a"), []string{"healthy", bad, "healthy"}; !slices.Equal(got, want) {
						r.t.Errorf("it was reported as %v, want %v", got, want)
					}
				})
			})
		}
	}
}

func TestAMemberThatFailsDuringAPauseCostsNoReadAndAtMostOneWrite(t *testing.T) {
	for name, fault := range faults {
		for kind, call := range map[string]op{"Get": get, "Put": put} {
			withRig(t, "abc", func(r *rig) {
				r.expectLoad(call, time.Second, "abc")
				r.set("b", fault)
				aMinute()
				most := 0
				if kind == "Put" && name != "leaderless" {
					most = 1
				}
				if failed := r.failures(call, 10, 500*ms); failed > most {
					r.t.Errorf("with a member %s, %d calls of %s failed", name, failed, kind)
				}
			})
		}
	}
}

func TestAMemberThatComesAndGoesStaysOut(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("a", loseLeader)
		for range 10 {
			r.expectLoad(put, 2*time.Second, "bc")
			r.set("a", heal)
			r.expectLoad(put, 1500*time.Millisecond, "bc")
			r.set("a", loseLeader)
		}
	})
}

func TestAHeavyReadOnAHealthyMemberIsSentOnce(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("abc", slowCalls(10*time.Second))
		var res result
		if sent := tally(r.during(func() { res = r.do(get, time.Minute) }), false); len(sent) != 1 || res.err != nil {
			r.t.Errorf("it went to %q, and returned %v", sent, res.err)
		}
	})
}

func TestAReadLeavesAHalfOpenConnectionToTheOnlyEndpoint(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(get, time.Second)
		r.set("a", func(m *member) { m.halfOpen = m.dials })
		if res := r.do(get, 4*time.Second); res.err != nil {
			r.t.Error(res.err)
		}
	})
}

func TestOnlyACallWithNoDeadlineGivesUpOnAnUnresponsiveMember(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		r.set("a", freeze)
		unbounded, bounded := r.start(r.t.Context(), put, 0), r.start(r.t.Context(), put, 2*time.Minute)
		read := r.start(r.t.Context(), readTxn, 2*time.Minute)
		if res := <-unbounded; res.took < 20*time.Second || res.took > 22*time.Second || !errclass.Inspect(res.err).MaybeApplied() {
			r.t.Errorf("with no deadline, got %v", res)
		}
		aMinute()
		r.set("a", heal)
		if res := <-bounded; res.err != nil {
			r.t.Errorf("with a deadline, got %v", res)
		}
		if res := <-read; res.err != nil {
			r.t.Errorf("a read with a deadline got %v", res)
		}
	})
}

func TestACallWithNoDeadlineWaitsForAMemberThatStillAnswers(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		r.set("a", stick)
		done := r.start(r.t.Context(), put, 0)
		aMinute()
		r.set("a", heal)
		if res := <-done; res.err != nil {
			r.t.Error(res.err)
		}
	})
}

func TestAnIntervalOfZeroTurnsHealthOff(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		calls := r.during(func() {
			news := r.watch(clientv3.WithRequireLeader(r.t.Context()), "a")
			r.set("abc", loseLeader)
			for range 3 {
				r.do(put, time.Second)
			}
			r.expectNews(news, time.Minute, nil)
		})
		if probes, sent := tally(calls, true), tally(calls, false); probes != "" || len(sent) != 4 {
			r.t.Errorf("probes went to %q, and a stream and three writes to %q", probes, sent)
		}
	}, func(_ *clientv3.Config, o *Options) { o.HealthInterval = 0 })
}

func TestALongCallStaysOnAHealthyMemberThatIsNoLongerListed(t *testing.T) {
	for name, call := range map[string]op{"put": put, "get": get} {
		t.Run(name, func(t *testing.T) {
			withRig(t, "ab", func(r *rig) {
				r.cli.SetEndpoints("a")
				r.load(put, time.Second)
				r.set("a", slowCalls(40*time.Second))
				var res result
				sent := tally(r.during(func() {
					done := r.start(r.t.Context(), call, 0)
					time.Sleep(time.Second)
					r.cli.SetEndpoints("b")
					res = <-done
				}), false)
				if res.err != nil || sent != "a" {
					r.t.Errorf("%s went to %q: %v %v", name, sent, res.took, res.err)
				}
				aMinute()
			})
		})
	}
}

func TestASlowSpellCostsNoTokenWhereNothingElseWouldLogIn(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		r.set("a", slow(1500*time.Millisecond))
		r.do(get, time.Second)
		time.Sleep(10 * time.Second)
		r.set("a", heal)
		aMinute()
		if res := r.do(put, 5*time.Second); res.err != nil {
			r.t.Errorf("a minute after a slow spell: %v", res.err)
		}
	}, withLogin, func(c *clientv3.Config, _ *Options) {
		c.DialOptions = append(c.DialOptions, grpc.WithUnaryInterceptor(func(ctx context.Context, m string, req, reply any, cc *grpc.ClientConn, inv grpc.UnaryInvoker, o ...grpc.CallOption) error {
			return inv(ctx, m, req, reply, cc, o...)
		}))
	})
}

// fixedAuth logs in without asking etcd.
type fixedAuth struct {
	clientv3.Auth
	token string
}

func (a fixedAuth) Authenticate(context.Context, string, string) (*clientv3.AuthenticateResponse, error) {
	return &clientv3.AuthenticateResponse{Token: a.token}, nil
}

func TestAnAuthFieldThatGetsItsTokenElsewhereRules(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.cli.Auth = fixedAuth{token: "2"}
		r.set("a", joinCluster(2)) // which takes only that token
		if res := r.do(get, 5*time.Second); res.err != nil {
			r.t.Error(res.err)
		}
	}, withLogin)
}

func TestAReadThatAFollowerForwardedToAFailedLeaderIsSentAgain(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(get, time.Second)
		r.set("a", func(m *member) { stick(m); slowCalls(7 * time.Second)(m) })
		done := r.start(r.t.Context(), func(ctx context.Context, _ clientv3.KV) (*pb.ResponseHeader, error) {
			_, err := r.cli.TimeToLive(ctx, 1)
			return nil, err
		}, time.Minute)
		time.Sleep(time.Second)
		r.elect("a")
		r.set("a", heal)
		if res := <-done; res.err != nil || res.took > 1500*time.Millisecond {
			r.t.Errorf("after an election of 1 s, got %v after %v", res.err, res.took)
		}
		aMinute()
	})
}

func TestReadsGetPastABadMemberBehindAGateway(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		var turn atomic.Int32
		r.set("a", func(m *member) { m.gateway = true })
		r.load(get, time.Second)
		r.set("a", func(m *member) {
			m.refuse = func(string, bool) error {
				if turn.Add(1)%3 == 0 {
					time.Sleep(30 * time.Second)
				}
				return nil
			}
		})
		failed := 0
		for i := range 100 {
			// The first are for the client to find out.
			if res := r.do(get, time.Second); res.err != nil && i >= 40 {
				failed++
			}
		}
		if failed > 5 {
			r.t.Errorf("%d of 60 reads failed", failed)
		}
		r.set("a", heal)
		aMinute()
	})
}

func TestALogThatBlocksHoldsUpNoFailover(t *testing.T) {
	var unblocked chan struct{}
	withRig(t, "abc", func(r *rig) {
		defer close(unblocked)
		r.load(get, time.Second)
		r.set("a", freeze)
		r.expectLoad(get, 5*time.Second, "bc")
		r.set("b", stick)
		r.expectLoad(get, 5*time.Second, "c")
	}, func(cfg *clientv3.Config, _ *Options) {
		unblocked = make(chan struct{})
		core, _ := observer.New(zap.WarnLevel)
		cfg.Logger = zap.New(core, zap.Hooks(func(e zapcore.Entry) error {
			if strings.HasPrefix(e.Message, "etcdx:") {
				<-unblocked
			}
			return nil
		}))
	})
}

// Until a probe shows who has a quorum again, reads still go to all members.
func TestAReadThatIsSentAsAnElectionEndsSoonLeavesTheFailedLeader(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.elect("a")
		r.load(get, time.Second)
		elected := time.Now().Add(1500 * time.Millisecond)
		r.set("a", stick)
		r.set("bc", func(m *member) {
			m.refuse = func(method string, probe bool) error {
				switch {
				case method == "Check":
				case probe:
					time.Sleep(time.Until(elected.Add(20 * time.Millisecond)))
				default:
					time.Sleep(time.Until(elected))
				}
				return nil
			}
		})
		readFromEach := func(timeout time.Duration) (reads []<-chan result) {
			for range 3 {
				reads = append(reads, r.start(r.t.Context(), get, timeout))
			}
			return reads
		}
		reads := readFromEach(2 * time.Second)
		time.Sleep(time.Second)
		r.elect("b")
		time.Sleep(time.Until(elected.Add(10 * time.Millisecond)))
		for i, read := range append(reads, readFromEach(500*time.Millisecond)...) {
			if res := <-read; res.err != nil {
				r.t.Errorf("read %d: %v", i, res.err)
			}
		}
	})
}

// grpc-proxy passes on etcd's errors as text, with the code Unknown.
func TestAReadThatMeetsAnElectionBehindAProxyIsRepeated(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(get, time.Second)
		r.set("a", refuseInTurn("Range", rpctypes.ErrLeaderChanged, nil))
		r.expectLoad(get, time.Second, "a")
	})
}

func TestASerializableReadWaitsForARevisionThatItsMemberLacks(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(get, time.Second)
		r.set("a", refuseInTurn("Range", rpctypes.ErrGRPCFutureRev, nil))
		if res := r.do(serializableGet, time.Second); res.err != nil {
			r.t.Error(res.err)
		}
	})
}
