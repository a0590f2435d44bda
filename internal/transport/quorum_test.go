package transport

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/stream"
)

func TestAQuorumReadTakesItsHeaderFromARequestThatProvesAQuorum(t *testing.T) {
	denied, forbidden := rpctypes.ErrGRPCPermissionDenied, status.Error(codes.PermissionDenied, "by the gateway")
	for name, tc := range map[string]struct {
		refusals map[string]error
		gateway  bool
		want     string
		wantErr  error
	}{
		"may read":                     {want: "Range"},
		"may not read":                 {refusals: map[string]error{"Range": denied}, want: "Range MemberList"},
		"may not list members":         {refusals: map[string]error{"Range": denied, "MemberList": forbidden}, want: "Range MemberList Txn"},
		"a gateway of unknown version": {refusals: map[string]error{"Range": denied}, gateway: true, want: "Range Txn"},
		"a gateway forbids reads":      {refusals: map[string]error{"Range": forbidden}, want: "Range", wantErr: stream.ErrReadRefused},
		"the leader goes meanwhile": {
			refusals: map[string]error{"Range": denied, "MemberList": rpctypes.ErrGRPCNoLeader}, want: "Range MemberList", wantErr: rpctypes.ErrGRPCNoLeader,
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, "a", func(r *rig) {
				r.set("a", func(m *member) { m.gateway = tc.gateway })
				r.watch(r.t.Context(), "a")
				aMinute()
				r.set("a", func(m *member) { m.refuse = func(method string, _ bool) error { return tc.refusals[method] } })
				var err error
				var methods []string
				for _, call := range r.during(func() { _, err = r.c.QuorumRead(r.t.Context()) }) {
					methods = append(methods, call.method)
				}
				methods = methods[:min(len(methods), len(strings.Fields(tc.want)))] // a failure sets off probes
				refused := errors.Is(err, stream.ErrReadRefused)
				if !slices.Equal(methods, strings.Fields(tc.want)) || !errors.Is(err, tc.wantErr) || refused != errors.Is(tc.wantErr, stream.ErrReadRefused) {
					r.t.Errorf("sent %v and got %v, want %s and %v", methods, err, tc.want, tc.wantErr)
				}
			})
		})
	}
}

func TestAQuorumReadReplacesAStaleToken(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.set("a", func(m *member) {
			m.refuse = func(method string, _ bool) error {
				if method != "Authenticate" && r.c.logins.Token().Serial() == 1 {
					return rpctypes.ErrGRPCInvalidAuthToken
				}
				return nil
			}
		})
		if reading, err := r.c.QuorumRead(r.t.Context()); err != nil || reading.ID != 1 || r.c.logins.Token().Serial() != 2 {
			r.t.Errorf("got %v and %v, after %d logins", reading, err, r.c.logins.Token().Serial())
		}
	}, withLogin)
}

// etcd 3.4 answers a linearizable MemberList without a quorum, as the rig's members do.
func TestCheckQuorumTakesNoMemberListForProofWhenClientv3HoldsTheToken(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.cli.Auth = fixedAuth{token: "1"}
		r.watch(r.t.Context(), "a")
		r.set("a", stick)
		ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
		defer cancel()
		if r.c.CheckQuorum(ctx) == nil {
			r.t.Error("a member that completes no read has proved a quorum")
		}
	}, withLogin)
}
