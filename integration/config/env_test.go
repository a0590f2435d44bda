package config

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"os"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/etcdx/etcdx/etcdconfig"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// These tests set variables, so they are not parallel.

// fromEnv calls FromEnv with no ETCDCTL_ variables but these, as NAME=value.
func fromEnv(t *testing.T, variables ...string) clientv3.Config {
	t.Helper()
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "ETCDCTL_") {
			t.Setenv(name, "")
		}
	}
	for _, pair := range append(variables, "DIAL_TIMEOUT=20s") {
		name, value, _ := strings.Cut(pair, "=")
		t.Setenv("ETCDCTL_"+name, value)
	}
	cfg, err := etcdconfig.FromEnv()
	kit.Check(t, err)
	cfg.Logger = zap.NewNop()
	return cfg
}

func TestTheVariablesGiveAClientThatLogsInAndFollowsItsFiles(t *testing.T) {
	c := cluster.Start(t, cluster.Config{ClientCertAuth: true, Auth: true, JWT: true})
	c.AddUser("app", "pass:word", "app/", cluster.Read)
	login, err := c.Admin().Authenticate(kit.Bounded(t), "app", "pass:word")
	kit.Check(t, err)
	for variable, user := range map[string]string{"USER=": "root", "USER=app:pass:word": "app", "AUTH_JWT_TOKEN=" + login.Token + "\n": "app"} {
		dir := t.TempDir()
		files := trusting(certs.MustCA(t)).showing(c.ClientCert).write(t, dir)
		cfg := fromEnv(t, variable, "ENDPOINTS="+kit.HostPort(c.Members[0].Endpoint())+"\r", `CACERT="`+files.CA+`"`, "CERT="+files.Cert, "KEY="+files.Key)
		trusting(c.CA).write(t, dir)
		expectUser(t, kit.Clientv3.Start(t, cfg), user)
		expectUser(t, kit.Etcdx.Start(t, cfg), user)
	}
}

// stubSRV has every SRV query for etcd's TLS service answered with host, inside the process.
func stubSRV(t *testing.T, host string) {
	answer := func(conn net.Conn) {
		defer func() { _ = conn.Close() }()
		var length uint16
		var msg dnsmessage.Message
		_ = binary.Read(conn, binary.BigEndian, &length)
		if query, _ := io.ReadAll(io.LimitReader(conn, int64(length))); msg.Unpack(query) != nil {
			return
		}
		q := msg.Questions[0]
		msg.Response, msg.Authoritative, msg.RCode = true, true, dnsmessage.RCodeNameError
		if q.Type == dnsmessage.TypeSRV && strings.HasPrefix(q.Name.String(), "_etcd-client-ssl._tcp.") {
			msg.RCode = dnsmessage.RCodeSuccess
			msg.Answers = []dnsmessage.Resource{{
				Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class},
				Body:   &dnsmessage.SRVResource{Target: dnsmessage.MustNewName(host + "."), Port: 1},
			}}
		}
		reply, _ := msg.Pack()
		_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
	}
	before := net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = before })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go answer(server)
		return client, nil
	}}
}

func TestSecureDiscoveryTrustsOnlyACertificateForTheDomain(t *testing.T) {
	stubSRV(t, "member.ours.test")
	c := cluster.Start(t, cluster.Config{ServerCert: &certs.Spec{DNSNames: []string{"member.ours.test", "ours.test"}}})
	discover := func(variables ...string) clientv3.Config {
		cfg := fromEnv(t, append(variables, "CACERT="+c.CAFile, "ENDPOINTS=unused.invalid:1")...)
		cfg.DialTimeout, cfg.DialOptions = 0, append(cfg.DialOptions, dialing(c))
		return cfg
	}
	for _, kind := range []kit.Kind{kit.Clientv3, kit.Etcdx} {
		kit.CheckWorks(t, kind.Start(t, discover("DISCOVERY_SRV=other.test")))
		kit.CheckWorks(t, kind.Start(t, discover("DISCOVERY_SRV=ours.test", "INSECURE_DISCOVERY=false")))
		awaitRefusal(t, kind.Start(t, discover("DISCOVERY_SRV=other.test", "INSECURE_DISCOVERY=false")), "other.test")
	}
}
