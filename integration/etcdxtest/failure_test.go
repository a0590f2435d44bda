package etcdxtest_test

import (
	"strings"
	"testing"

	"github.com/etcdx/etcdx/etcdxtest"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

func withFlags(flags ...string) func(testing.TB) {
	return func(t testing.TB) { etcdxtest.NewCluster(t, 3, etcdxtest.WithFlags(flags...)) }
}

func onTheOnlyMember(steps ...func(*etcdxtest.Member)) func(testing.TB) {
	return func(t testing.TB) {
		m := etcdxtest.NewCluster(t, 1).Members()[0]
		for _, step := range steps {
			step(m)
		}
	}
}

func TestAMistakeFailsTheTestWithASentenceThatSaysWhy(t *testing.T) {
	t.Parallel()
	kill, restart := (*etcdxtest.Member).Kill, (*etcdxtest.Member).Restart
	freeze, isolate := (*etcdxtest.Member).Freeze, (*etcdxtest.Member).Isolate
	for name, tc := range map[string]struct {
		mistake func(testing.TB)
		want    string
	}{
		"size 0":               {func(t testing.TB) { etcdxtest.NewCluster(t, 0) }, "at least 1 member, and the size is 0"},
		"size -1":              {func(t testing.TB) { etcdxtest.NewCluster(t, -1) }, "at least 1 member, and the size is -1"},
		"unknown flag":         {withFlags("--no-such-flag"), "flag provided but not defined: -no-such-flag"},
		"flag with no dashes":  {withFlags("max-txn-ops=1"), "max-txn-ops=1"},
		"malformed value":      {withFlags("--max-txn-ops=many"), "for flag -max-txn-ops"},
		"impossible value":     {withFlags("--election-timeout=1"), "should be at least as 5 times"},
		"reserved flag":        {withFlags("--listen-client-urls", "http://127.0.0.1:0"), "cannot set --listen-client-urls"},
		"killing the dead":     {onTheOnlyMember(kill, kill), "cannot kill m0, because it is dead"},
		"freezing the dead":    {onTheOnlyMember(kill, freeze), "cannot freeze m0, because it is dead"},
		"isolating the dead":   {onTheOnlyMember(kill, isolate), "cannot isolate m0, because it is dead"},
		"isolating the only":   {onTheOnlyMember(isolate), "because it has no peers"},
		"restarting the alive": {onTheOnlyMember(restart), "cannot restart m0, because it is running"},
		"root's password changed": {func(t testing.TB) {
			c := etcdxtest.NewCluster(t, 1, etcdxtest.WithAuth())
			kit.Check(t, kit.ErrOf(c.Client().UserChangePassword(kit.Bounded(t), "root", "another")))
			c.Leader()
		}, "because the test has set root's password"},
		"no quorum": {func(t testing.TB) {
			c := etcdxtest.NewCluster(t, 3)
			c.Members()[0].Kill()
			c.Members()[2].Isolate()
			c.Members()[2].Freeze()
			c.Leader()
		}, "no quorum: it takes 2 of 3 members, and m0 is dead, m2 is frozen and isolated"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			failure := runInner(t, tc.mistake).failure
			sentence, _, _ := strings.Cut(failure, "\n")
			if !strings.Contains(sentence, tc.want) {
				t.Errorf("want %q in the first line of: %s", tc.want, failure)
			}
		})
	}
}

func TestUndoingAFaultThatIsNotThereIsHarmless(t *testing.T) {
	t.Parallel()
	thaw, rejoin := (*etcdxtest.Member).Thaw, (*etcdxtest.Member).Rejoin
	if inner := runInner(t, onTheOnlyMember(thaw, rejoin, (*etcdxtest.Member).Kill, thaw, rejoin)); inner.Failed() {
		t.Error(inner.failure)
	}
}

func TestOnlyATestThatFailsShowsTheEndOfEachLog(t *testing.T) {
	t.Parallel()
	failed := runInner(t, func(t testing.TB) {
		etcdxtest.NewCluster(t, 2).Members()[0].Kill()
		t.Fatalf("on purpose")
	})
	logs := strings.Split(failed.log.String(), "--- end of ")[1:]
	if len(logs) != 2 {
		t.Fatalf("the test failed with %q, and logged: %s", failed.failure, &failed.log)
	}
	for i, name := range []string{"m0.log", "m1.log"} {
		if !strings.HasPrefix(logs[i], name) || !strings.Contains(logs[i], `"msg":`) {
			t.Errorf("in place of the end of %s there is: %s", name, logs[i])
		}
	}

	if passed := runInner(t, onTheOnlyMember()); passed.Failed() || strings.Contains(passed.log.String(), "m0.log") {
		t.Errorf("a test that should pass has the failure %q, and logged: %s", passed.failure, &passed.log)
	}
}
