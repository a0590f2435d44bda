package streamtest

import (
	"context"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
)

// pipeSize is more responses than a test leaves unread.
const pipeSize = 1 << 14

// A Pipe is a gRPC stream whose server is the test.
type Pipe[Req, Resp protoadapt.MessageV1] struct {
	grpc.ClientStream
	// Attempt is the one that opened the stream.
	Attempt *Attempt
	// Break ends the stream with an error.
	Break context.CancelCauseFunc

	ctx       context.Context
	handle    func(Req)
	responses chan Resp
}

// NewPipe returns a stream that ends with ctx, and gives each request to handle.
func NewPipe[Req, Resp protoadapt.MessageV1](ctx context.Context, a *Attempt, handle func(Req)) *Pipe[Req, Resp] {
	p := &Pipe[Req, Resp]{Attempt: a, handle: handle, responses: make(chan Resp, pipeSize)}
	p.ctx, p.Break = context.WithCancelCause(ctx)
	a.opener.mu.Lock()
	defer a.opener.mu.Unlock()
	a.opener.pipes = append(a.opener.pipes, p.ctx)
	return p
}

// Respond sends a response to the client.
func (p *Pipe[Req, Resp]) Respond(resp Resp) { p.responses <- resp }

// Err returns why the stream has ended, or nil. That is io.EOF after a clean end.
func (p *Pipe[Req, Resp]) Err() error { return context.Cause(p.ctx) }

// SendMsg implements grpc.ClientStream.
func (p *Pipe[Req, Resp]) SendMsg(m any) error {
	p.handle(m.(Req))
	return nil
}

// CloseSend implements grpc.ClientStream.
func (p *Pipe[Req, Resp]) CloseSend() error {
	p.Break(io.EOF)
	return nil
}

// RecvMsg implements grpc.ClientStream.
func (p *Pipe[Req, Resp]) RecvMsg(m any) error {
	select {
	case resp := <-p.responses:
		proto.Merge(protoadapt.MessageV2Of(m.(Resp)), protoadapt.MessageV2Of(resp))
		return nil
	case <-p.ctx.Done():
		return p.Err()
	}
}
