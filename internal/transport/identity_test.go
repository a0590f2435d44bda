package transport

import (
	"slices"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
)

func logins(calls []seenCall) (members string) {
	return tally(slices.DeleteFunc(calls, func(call seenCall) bool { return call.method != "Authenticate" }), false)
}

func TestALoginAsAnotherUserLeavesTheClientsTokenAlone(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		before := r.c.logins.Token()
		ctx := metadata.AppendToOutgoingContext(r.t.Context(), rpctypes.MetadataClientAPIVersionKey, "3.7")
		resp, err := r.cli.Authenticate(ctx, "other", "password")
		if err != nil || resp.Token == "" || r.c.logins.Token() != before {
			r.t.Errorf("got %v and %v, and the token of login %d", resp, err, r.c.logins.Token().Serial())
		}
	}, withLogin)
}

func TestEachStreamLogsInWhileAuthIsOff(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.set("a", func(*member) { r.auth = false })
		r.set("a", refuseInTurn("Authenticate", rpctypes.ErrGRPCAuthNotEnabled, rpctypes.ErrGRPCAuthNotEnabled))
		_, _ = r.cli.Authenticate(r.t.Context(), "user", "secret")
		if got := logins(r.during(func() { r.watch(r.t.Context(), "a") })); got != "a" {
			r.t.Errorf("logins went to %q", got)
		}
	}, withLogin)
}

func TestAutoSyncTriesAnAddressWithoutThePassword(t *testing.T) {
	withRig(t, "ab", func(r *rig) {
		r.cli.SetEndpoints("a")
		r.set("b", joinCluster(2))
		var err error
		calls := r.during(func() { err = newAutoSync(r.c).try(r.t.Context(), []string{"b"}, 1) })
		if got := logins(calls); got != "" || err == nil {
			r.t.Errorf("logins went to %q, and the trial gave %v", got, err)
		}
	}, withLogin)
}
