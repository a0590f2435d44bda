package config

import (
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/etcdx/etcdx/etcdconfig"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// twoUsers starts a member that knows its clients by their certificates. Besides root's
// there is app's, which may read only under app/.
func twoUsers(t *testing.T) (c *cluster.Fixture, root, app contents) {
	c = cluster.Start(t, cluster.Config{ClientCertAuth: true, Auth: true})
	c.AddUser("app", "unused", "app/", cluster.Read)
	return c, trusting(c.CA).showing(c.ClientCert), trusting(c.CA).showing(c.CA.MustIssue(t, certs.Spec{CommonName: "app"}))
}

func expectUser(t *testing.T, cli *clientv3.Client, want string) {
	t.Helper()
	got := "root"
	if _, err := cli.Get(kit.Bounded(t), "outside"); errors.Is(err, rpctypes.ErrPermissionDenied) {
		got = "app"
	} else {
		kit.Check(t, err)
	}
	if got != want {
		t.Fatalf("etcd takes the client for %s, want %s", got, want)
	}
}

func TestANewCertificateIsShownOnTheNextConnection(t *testing.T) {
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c, root, app := twoUsers(t)
		dir := t.TempDir()
		cfg := withFiles(t, c, root.write(t, dir))
		cfg.TLS.ClientSessionCache = tls.NewLRUClientSessionCache(1)
		cli := kind.Start(t, cfg)
		expectUser(t, cli, "root")

		app.write(t, dir)
		reconnect(t, c, cli)
		expectUser(t, cli, "app")
	})
}

// Kubernetes links each file to ..data/name, and renames a new link over ..data.
func TestFilesMayBeSwappedThroughASymbolicLink(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("a symbolic link takes a privilege")
	}
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c, root, app := twoUsers(t)
		mount, before, after := t.TempDir(), t.TempDir(), t.TempDir()
		link := func(target, name string) string {
			kit.Check(t, os.Symlink(target, filepath.Join(mount, name)))
			return filepath.Join(mount, name)
		}
		root.write(t, before)
		data := link(before, "..data")
		cli := kind.Start(t, withFiles(t, c, etcdconfig.TLSFiles{
			CA: link("..data/ca.crt", "ca.crt"), Cert: link("..data/tls.crt", "tls.crt"), Key: link("..data/tls.key", "tls.key"),
		}))
		expectUser(t, cli, "root")

		app.write(t, after)
		kit.Check(t, errors.Join(os.Rename(link(after, "..data_tmp"), data), os.RemoveAll(before)))
		reconnect(t, c, cli)
		expectUser(t, cli, "app")
	})
}

func TestTheCAIsReplacedWithNoRestartAndTheOldOneIsThenRefused(t *testing.T) {
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		oldCA, newCA := certs.MustCA(t), certs.MustCA(t)
		serverDir, dir := t.TempDir(), t.TempDir()
		signServer := func(ca *certs.CA) etcdconfig.TLSFiles { // etcd reads these for each connection
			return contents{}.showing(ca.MustIssue(t, certs.Loopback())).write(t, serverDir)
		}
		server := signServer(oldCA)
		c := cluster.Start(t, cluster.Config{TLS: true, Flags: []string{"--cert-file=" + server.Cert, "--key-file=" + server.Key}})
		cli := kind.Start(t, withFiles(t, c, trusting(oldCA).write(t, dir)))
		kit.CheckWorks(t, cli)

		trusting(oldCA, newCA).write(t, dir)
		reconnect(t, c, cli)
		signServer(newCA)
		reconnect(t, c, cli)
		trusting(newCA).write(t, dir)
		reconnect(t, c, cli)
		kit.Check(t, kit.ErrOf(cli.Status(kit.Bounded(t), cli.Endpoints()[0]))) // which dials for itself

		signServer(oldCA)
		c.Members[0].Proxy.Reset()
		awaitRefusal(t, cli, "unknown authority")
	})
}

// docs/production.md has the members restarted for this reason.
func TestAMemberTrustsANewCAOnlyOnceItIsRestarted(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{ClientCertAuth: true})
	newCA, dir := certs.MustCA(t), t.TempDir()
	cli := kit.Etcdx.Start(t, withFiles(t, c, trusting(c.CA).showing(c.ClientCert).write(t, dir)))
	kit.CheckWorks(t, cli)

	kit.Check(t, os.WriteFile(c.CAFile, trusting(c.CA, newCA).ca, 0o600))
	trusting(c.CA, newCA).showing(newCA.MustIssue(t, certs.Spec{})).write(t, dir)
	c.Members[0].Proxy.Reset()
	awaitRefusal(t, cli, "the server rejected the client certificate")

	c.Members[0].Kill()
	c.Restart(c.Members[0])
	reconnect(t, c, cli)
}

func watchLog(cfg *clientv3.Config) (warnings func() []observer.LoggedEntry) {
	core, logs := observer.New(zap.WarnLevel)
	cfg.Logger = zap.New(core)
	return func() []observer.LoggedEntry { return logs.FilterMessageSnippet("TLS files").All() }
}

func awaitWarnings(t *testing.T, warnings func() []observer.LoggedEntry, n int, lastCause string) {
	t.Helper()
	kit.Eventually(t, func() error {
		if got := warnings(); len(got) != n || !strings.Contains(fmt.Sprint(got[n-1].ContextMap()), lastCause) {
			return fmt.Errorf("want %d warnings, the last with %q, got %v", n, lastCause, got)
		}
		return nil
	})
}

func TestBadFilesLeaveTheLastGoodSetInUseAndAreLoggedOnce(t *testing.T) {
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c, root, app := twoUsers(t)
		dir, otherCA := t.TempDir(), certs.MustCA(t).CertPEM
		cfg := clientv3.Config{Endpoints: []string{c.Members[0].Endpoint()}}
		warnings := watchLog(&cfg)
		files := root.write(t, dir)
		kit.Check(t, files.Apply(&cfg))
		cli := kind.Start(t, cfg)
		expectUser(t, cli, "root")

		expired := trusting(c.CA).showing(c.CA.MustIssue(t, certs.Spec{CommonName: "root"}.Expired()))
		for i, bad := range []struct {
			contents
			cause string
		}{
			{contents{otherCA, root.cert, app.key}, "does not match"},
			{contents{root.ca, root.cert, root.key[:80]}, "tls.key has a PEM block that is cut short"},
			{contents{append(otherCA, root.ca[:80]...), root.cert, root.key}, "ca.crt has a PEM block that is cut short"},
			{contents{[]byte{}, root.cert, root.key}, "ca.crt holds no certificate"},
			{contents{root.ca, root.cert, nil}, "cannot read TLSFiles.Key"},
			{expired, "expired on"},
		} {
			app.write(t, dir)
			reconnect(t, c, cli)

			kit.Check(t, os.Remove(files.Key))
			bad.write(t, dir)
			reconnect(t, c, cli)
			reconnect(t, c, cli)
			expectUser(t, cli, "app")
			awaitWarnings(t, warnings, i+1, bad.cause)
		}
	})
}

func TestEtcdxTakesEndpointsAndALoggerThatAreSetAfterApply(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{TLS: true})
	dir := t.TempDir()
	cfg := clientv3.Config{Endpoints: []string{"http://replaced.invalid:1"}}
	kit.Check(t, trusting(certs.MustCA(t)).write(t, dir).Apply(&cfg))
	cfg.Endpoints = []string{c.Members[0].Endpoint()}
	warnings := watchLog(&cfg)
	trusting(c.CA).write(t, dir)
	cli := kit.Etcdx.Start(t, cfg)
	kit.CheckWorks(t, cli)

	contents{ca: []byte("half")}.write(t, dir)
	reconnect(t, c, cli)
	awaitWarnings(t, warnings, 1, "holds no certificate")
}

func TestASecondApplyKeepsFollowingTheFilesThatItLeavesOut(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{ClientCertAuth: true})
	dir := t.TempDir()
	cfg := withFiles(t, c, trusting(certs.MustCA(t)).write(t, dir))
	kit.Check(t, contents{}.showing(c.ClientCert).write(t, dir).Apply(&cfg))
	trusting(c.CA).write(t, dir)
	kit.CheckWorks(t, kit.Clientv3.Start(t, cfg))
}
