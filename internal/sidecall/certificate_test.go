package sidecall_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// underCertificate has a request with no token run as a user who does not exist.
func (f *fixture) underCertificate(version string) {
	f.Set(func(rules *etcdtest.GuardRules) {
		rules.Version, rules.Certificate = version, true
		rules.Before = func(_ context.Context, r etcdtest.Request) error {
			if r.Method == "Authenticate" {
				time.Sleep(100 * time.Millisecond)
			}
			if r.Method == "Range" && r.Token == "" {
				return rpctypes.ErrGRPCPermissionDenied
			}
			return nil
		}
	})
}

func withToken(r etcdtest.Request) bool { return r.Token != "" }

func TestUnderACertificateAtMostOneReadGoesWithNoToken(t *testing.T) {
	for _, version := range []string{"3.7.4", "3.4.37"} {
		withMember(t, func(f *fixture) {
			f.underCertificate(version)
			reads := f.During("Range", func() {
				f.start()
				f.keepProbed()
				time.Sleep(time.Minute)
			})
			if n := len(slices.DeleteFunc(reads, withToken)); n > 1 {
				f.Errorf("%d on %s", n, version)
			}
		})
	}
}

func TestUnderACertificateProbesListTheMembersAndNeedNoToken(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.underCertificate("3.7.4")
		f.start()
		f.keepProbed()
		time.Sleep(time.Minute)
		sent := f.During("", func() { time.Sleep(10 * time.Second) })
		if slices.ContainsFunc(sent, withToken) || sent[0].Method != "MemberList" {
			f.Errorf("the requests were %v", sent)
		}
	})
}

func TestAProbeThatNeedsTheTokenHasAStaleOneReplaced(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.underCertificate("3.4.37")
		f.start()
		f.keepProbed()
		time.Sleep(time.Minute)
		f.Revoke()
		if logins := f.During("Authenticate", func() { time.Sleep(time.Minute) }); len(logins) != 1 {
			f.Errorf("%d logins", len(logins))
		}
	})
}

func TestWithNoCertificateProbesAndChecksCarryNoToken(t *testing.T) {
	for _, version := range []string{"3.7.4", "3.4.37"} {
		withMember(t, func(f *fixture) {
			f.Set(func(rules *etcdtest.GuardRules) { rules.Version = version })
			f.start()
			f.keepProbed()
			time.Sleep(time.Minute)
			sent := f.During("", func() {
				time.Sleep(5 * time.Second)
				etcdtest.Check(f, etcdx.CheckQuorum(f.Context(), f.cli))
			})
			if slices.ContainsFunc(sent, withToken) || sent[0].Method != "Range" {
				f.Errorf("on %s the requests were %v", version, sent)
			}
		})
	}
}

func TestAReadThatIsRefusedOnceAuthIsOnBringsALogin(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.Set(func(rules *etcdtest.GuardRules) { rules.Version, rules.Certificate = "3.4.37", true })
		f.On("Authenticate", 0, rpctypes.ErrGRPCAuthNotEnabled)
		f.start()
		f.On("Range", 0, rpctypes.ErrGRPCPermissionDenied)
		if logins := f.During("Authenticate", func() { _, _ = f.caller.QuorumRead(f.Context()) }); len(logins) != 1 {
			f.Errorf("%d logins", len(logins))
		}
	})
}
