package tlsfiles

// A tls.Config has no hook that changes its CAs. The usual way round, InsecureSkipVerify
// with VerifyConnection, is not told which IP address was dialed, and so cannot check it.
// Hence a dial option, whose credentials give each handshake a tls.Config of its own and
// leave all verification to crypto/tls.

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"go.etcd.io/etcd/client/pkg/v3/logutil"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/etcdx/etcdx/internal/cause"
)

// Apply has clients made from cfg use the files, as they are at each new connection. It
// replaces cfg.TLS and cfg.DialOptions by copies. With no file given it does nothing.
func (s *Set) Apply(cfg *clientv3.Config) {
	if s.Roots == nil && s.Pair == nil {
		return
	}
	src := &source{firstRoots: s.Roots, lastGood: s}
	if cfg.TLS = cfg.TLS.Clone(); cfg.TLS == nil {
		cfg.TLS = new(tls.Config)
	}
	if s.Roots != nil {
		cfg.TLS.RootCAs = s.Roots
	}
	if s.Pair != nil {
		// Like etcdctl, this presents the certificate whichever CAs the server asks for.
		cfg.TLS.Certificates = nil
		cfg.TLS.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			set, _ := src.current() // the credentials log the error
			return set.Pair, nil
		}
	}
	opt := option{source: src}
	opt.DialOption = opt.ForClient(*cfg, logOf(*cfg))
	// It goes first, so that credentials of the program's own outrank it as they do cfg.TLS.
	others := slices.DeleteFunc(slices.Clone(cfg.DialOptions), isOption)
	cfg.DialOptions = append([]grpc.DialOption{opt}, others...)
}

// Applied returns the files that an earlier Apply has given cfg, if any.
func Applied(cfg *clientv3.Config) (ca, cert, key File) {
	if i := slices.IndexFunc(cfg.DialOptions, isOption); i >= 0 {
		set, _ := cfg.DialOptions[i].(option).source.current()
		return set.CA.File, set.Cert.File, set.Key.File
	}
	return ca, cert, key
}

// A source is the files of one Apply. All clients made from that config share it.
type source struct {
	firstRoots *x509.CertPool // what Apply put in the config; nil if there is no CA file

	mu       sync.Mutex // held while reading, so that an older set never replaces a newer one
	lastGood *Set       // never nil
}

// current reads the files. With an error, it returns the last good set.
func (s *source) current() (*Set, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	set, err := s.lastGood.again()
	if err == nil {
		s.lastGood = set
	}
	return s.lastGood, err
}

// A logFunc is the method Log of a zap.Logger.
type logFunc = func(zapcore.Level, string, ...zap.Field)

// logOf returns the log that clientv3 gives a client made from cfg.
func logOf(cfg clientv3.Config) logFunc {
	build := sync.OnceValues(func() (*zap.Logger, error) {
		switch {
		case cfg.Logger != nil:
			return cfg.Logger, nil
		case cfg.LogConfig != nil:
			return cfg.LogConfig.Build()
		default:
			return logutil.CreateDefaultZapLogger(zap.InfoLevel)
		}
	})
	return func(level zapcore.Level, message string, fields ...zap.Field) {
		if logger, err := build(); err == nil { // otherwise clientv3 has refused cfg
			logger.Log(level, message, fields...)
		}
	}
}

// An option is the dial option that Apply adds. Plain clientv3 uses the embedded one,
// which fits the config as it was then. etcdx.New calls ForClient with the final config.
type option struct {
	grpc.DialOption
	source *source
}

func isOption(opt grpc.DialOption) bool {
	_, ok := opt.(option)
	return ok
}

// ForClient returns the dial option for a client that has this config and this log.
func (o option) ForClient(cfg clientv3.Config, log logFunc) grpc.DialOption {
	firstIsPlain := len(cfg.Endpoints) > 0 && cause.HasScheme(cfg.Endpoints[0], "http")
	if cfg.TLS == nil || firstIsPlain { // clientv3 then ignores cfg.TLS
		return grpc.EmptyDialOption{}
	}
	return grpc.WithTransportCredentials(&rereading{TransportCredentials: credentials.NewTLS(cfg.TLS), base: cfg.TLS, source: o.source, log: log})
}

// rereading is the credentials of one client.
type rereading struct {
	credentials.TransportCredentials // for the methods that a client does not use

	base   *tls.Config
	source *source
	log    logFunc
	warned atomic.Bool // set from a failed reading until the next good one
}

func (r *rereading) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	set, err := r.source.current()
	if warned := r.warned.Swap(err != nil); err != nil && !warned {
		r.log(zap.WarnLevel, "etcdx: the TLS files cannot be used, so the last good ones are kept", zap.String("error", cause.Escape(err.Error())))
	}
	cfg := r.base.Clone()
	if cfg.RootCAs == r.source.firstRoots { // otherwise the program has set CAs of its own
		cfg.RootCAs = set.Roots
	}
	cfg.ClientSessionCache = nil // a resumed session would keep the old certificate
	return credentials.NewTLS(cfg).ClientHandshake(ctx, authority, conn)
}

func (r *rereading) Info() credentials.ProtocolInfo { return credentials.NewTLS(r.base).Info() }

func (r *rereading) Clone() credentials.TransportCredentials { return r }
