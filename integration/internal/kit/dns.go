package kit

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
)

// stubNameLookUps has every DNS query answered inside the process, with "no such
// host". It also keeps gRPC from handing names to an HTTP proxy.
func stubNameLookUps() {
	forgetHTTPProxy()
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go denyName(server)
		return client, nil
	}}
}

// forgetHTTPProxy has net/http, which gRPC asks, make its one reading of the environment
// while that names no proxy. The go commands that tests run may still need it.
func forgetHTTPProxy() {
	for _, name := range []string{"HTTPS_PROXY", "https_proxy"} {
		if value, ok := os.LookupEnv(name); ok {
			_ = os.Unsetenv(name)
			defer func() { _ = os.Setenv(name, value) }()
		}
	}
	_, _ = http.ProxyFromEnvironment(&http.Request{URL: new(url.URL)})
}

// denyName sends a query back as its own answer. On a stream, DNS puts the
// length before each message.
func denyName(conn net.Conn) {
	defer func() { _ = conn.Close() }()
	var length [2]byte
	if _, err := io.ReadFull(conn, length[:]); err != nil {
		return
	}
	msg := make([]byte, binary.BigEndian.Uint16(length[:]))
	if _, err := io.ReadFull(conn, msg); err != nil {
		return
	}
	const response, recursion, noSuchName = 0x8000, 0x0180, 0x0003
	binary.BigEndian.PutUint16(msg[2:], response|recursion|noSuchName)
	_, _ = conn.Write(append(length[:], msg...))
}
