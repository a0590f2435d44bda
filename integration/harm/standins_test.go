package harm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/stats"

	"github.com/etcdx/etcdx/integration/internal/kit"
)

// usualCodec is taken before any test registers another.
var usualCodec = encoding.GetCodecV2(proto.Name)

// codec has gRPC's older interface, as vtprotobuf's does.
type codec struct{ used func() }

func (codec) Name() string { return proto.Name }

func (c codec) Marshal(v any) ([]byte, error) {
	c.used()
	data, err := usualCodec.Marshal(v)
	defer data.Free()
	return data.Materialize(), err
}

func (codec) Unmarshal(data []byte, v any) error {
	return usualCodec.Unmarshal(mem.BufferSlice{mem.SliceBuffer(data)}, v)
}

type compressor struct{ used func() }

func (compressor) Type() string { return gzip.Name }

func (c compressor) Do(w io.Writer, data []byte) error {
	c.used()
	zipper, err := encoding.GetCompressor(gzip.Name).Compress(w)
	if err != nil {
		return err
	}
	_, err = zipper.Write(data)
	return errors.Join(err, zipper.Close())
}

type statsHandler struct{ onReply, onConnection func() }

func (statsHandler) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (statsHandler) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }

func (h statsHandler) HandleRPC(_ context.Context, s stats.RPCStats) {
	if _, ok := s.(*stats.InPayload); ok {
		h.onReply()
	}
}

func (h statsHandler) HandleConn(_ context.Context, s stats.ConnStats) {
	if _, ok := s.(*stats.ConnBegin); ok {
		h.onConnection()
	}
}

type callCredentials func(context.Context) error

func (callCredentials) RequireTransportSecurity() bool { return false }

func (c callCredentials) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	return map[string]string{"authorization": "for a gateway"}, c(ctx)
}

// tcpCredentials need the socket, as those that set an option on it do.
type tcpCredentials struct {
	credentials.TransportCredentials
	used func()
}

func (c tcpCredentials) Clone() credentials.TransportCredentials { return c }

func (c tcpCredentials) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	if _, ok := conn.(*net.TCPConn); !ok {
		return nil, nil, fmt.Errorf("the credentials were given a %T", conn)
	}
	c.used()
	return c.TransportCredentials.ClientHandshake(ctx, authority, conn)
}

// dialByName replaces the endpoints with names that only its dialer knows.
func dialByName(cfg *clientv3.Config, used func()) {
	addrs := make(map[string]string)
	for i, endpoint := range cfg.Endpoints {
		cfg.Endpoints[i] = fmt.Sprintf("pod-%d", i)
		addrs[cfg.Endpoints[i]] = kit.HostPort(endpoint)
	}
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithContextDialer(func(ctx context.Context, name string) (net.Conn, error) {
		used()
		return new(net.Dialer).DialContext(ctx, "tcp", addrs[name])
	}))
}

func beforeCalls(used func()) grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		used()
		return invoke(ctx, method, req, reply, cc, opts...)
	}
}

func beforeStreams(used func()) grpc.StreamClientInterceptor {
	return func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		used()
		return open(ctx, desc, cc, method, opts...)
	}
}

type sink func()

func (s sink) Write(line []byte) (int, error) {
	s()
	return len(line), nil
}

func loggerTo(level zapcore.Level, write func()) *zap.Logger {
	encoder := zapcore.NewJSONEncoder(zap.NewProductionEncoderConfig())
	return zap.New(zapcore.NewCore(encoder, zapcore.AddSync(sink(write)), level))
}
