// Package config tests etcdconfig against real members, with clientv3 and with etcdx.
package config

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/etcdconfig"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

func TestMain(m *testing.M) { kit.Main(m, 6) }

// contents is what a client's three files hold. A file with no text is not given.
type contents struct{ ca, cert, key []byte }

func trusting(cas ...*certs.CA) (c contents) {
	for _, ca := range cas {
		c.ca = append(c.ca, ca.CertPEM...)
	}
	return c
}

func (c contents) showing(cert *certs.Cert) contents {
	return contents{c.ca, cert.CertPEM, cert.KeyPEM}
}

// write overwrites the files in dir, in place.
func (c contents) write(t *testing.T, dir string) etcdconfig.TLSFiles {
	t.Helper()
	write := func(name string, text []byte) string {
		if text == nil {
			return ""
		}
		kit.Check(t, os.WriteFile(filepath.Join(dir, name), text, 0o600))
		return filepath.Join(dir, name)
	}
	return etcdconfig.TLSFiles{CA: write("ca.crt", c.ca), Cert: write("tls.crt", c.cert), Key: write("tls.key", c.key)}
}

// withFiles returns a config for c's first member that has no TLS settings but the files.
func withFiles(t *testing.T, c *cluster.Fixture, files etcdconfig.TLSFiles) clientv3.Config {
	t.Helper()
	cfg := clientv3.Config{Endpoints: []string{c.Members[0].Endpoint()}, Logger: c.ClientConfig().Logger}
	kit.Check(t, files.Apply(&cfg))
	return cfg
}

// reconnect breaks cli's connection, and waits until it works on a new one.
func reconnect(t *testing.T, c *cluster.Fixture, cli *clientv3.Client) {
	t.Helper()
	c.Members[0].Proxy.Reset()
	kit.Check(t, kit.ErrOf(cli.Get(kit.Bounded(t), "app/key")))
}

// awaitRefusal waits until cli has no connection, for a reason that holds words.
func awaitRefusal(t *testing.T, cli *clientv3.Client, words string) {
	t.Helper()
	kit.Eventually(t, func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		if err := etcdx.WaitReady(ctx, cli); err == nil || !strings.Contains(err.Error(), words) {
			return fmt.Errorf("waiting for %q, got %v", words, err) //nolint:errorlint // err may be nil.
		}
		return nil
	})
}
