package ordinary

import (
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx"
)

// A chore is one thing that an operator does. When it returns, all is in order again.
type chore struct {
	name string
	do   func(*site, *testing.T)
	// errors matches what a call can get meanwhile, with either client.
	errors []func(error) bool
	// shortIn names the setups in which the short form does it.
	shortIn []string
}

var chores = []chore{
	{"replace a permission", (*site).replacePermission, errs(is(rpctypes.ErrPermissionDenied)), []string{jwt}},
	{"add roles", (*site).addRoles, nil, []string{jwt}},
	{"change the password", (*site).changePassword, errs(is(rpctypes.ErrAuthFailed)), []string{simple}},
	{"turn auth off", (*site).turnAuthOff, nil, []string{jwt}},
	// A call that has no token yet runs as the user that the certificate names.
	{"turn auth on", (*site).turnAuthOn, errs(is(rpctypes.ErrPermissionDenied)), []string{jwt}},
	{"rotate certificates", (*site).rotateCertificates, errs(brokeInFlight), []string{certificate}},
	{"raise and clear the space alarm", (*site).raiseAndClearAlarm, errs(is(rpctypes.ErrNoSpace)), []string{simple}},
	{"compact", (*site).compact, nil, []string{certificate}},
	{"defragment a follower", (*site).defragmentFollower, nil, []string{certificate}},
	{"replace a member", (*site).replaceMember, errs(etcdx.MaybeApplied), nil},
	{"add and remove a member", (*site).addAndRemoveMember, errs(etcdx.MaybeApplied), nil},
	{"restart each member", (*site).restartEach, errs(etcdx.MaybeApplied), []string{certificate}},
	{"overload the leader", (*site).overloadLeader, errs(etcdx.MaybeApplied, timedOut), nil},
	{"overload the only endpoint", (*site).overloadOnlyEndpoint, errs(etcdx.MaybeApplied, timedOut), []string{simple}},
}

func errs(matchers ...func(error) bool) []func(error) bool { return matchers }

func TestWhatSurvivesAnOperatorsDayWithClientv3SurvivesWithEtcdx(t *testing.T) {
	long(t)
	takeMachine(t)
	for _, how := range setups {
		t.Run(how.name, func(t *testing.T) {
			t.Parallel()
			s := startSite(t, how)
			for _, c := range chores {
				if !*full && !slices.Contains(c.shortIn, how.name) {
					continue
				}
				t.Run(c.name, func(t *testing.T) {
					s.pair.witness = witnessReads(t, s.Admin())
					c.do(s, t)
					if *full {
						time.Sleep(outlast) // or else what ends late is laid to the next chore
					}
					s.pair.compare(t, allowance{errors: c.errors})
				})
			}
		})
	}
}
