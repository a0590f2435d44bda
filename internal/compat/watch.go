package compat

import (
	"context"
	"errors"
	"reflect"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// WatchOptions is what the arguments of a Watch call ask for.
type WatchOptions struct {
	Request       *pb.WatchCreateRequest
	CreatedNotify bool
	// LogBacklog is set by WithWatchBufLog.
	LogBacklog bool
}

// ParseWatch applies the options of a Watch call. Like clientv3's Watch, it panics
// on one that a watch cannot have, such as a limit.
func ParseWatch(key string, opts ...clientv3.OpOption) WatchOptions {
	var op clientv3.Op
	closedWatcher().Watch(context.Background(), key, func(built *clientv3.Op) {
		for _, opt := range opts {
			opt(built)
		}
		op = *built
	})
	req := &pb.WatchCreateRequest{
		Key:            op.KeyBytes(),
		RangeEnd:       op.RangeBytes(),
		StartRevision:  op.Rev(),
		ProgressNotify: progressNotify.in(&op),
		PrevKv:         prevKV.in(&op),
		Fragment:       fragment.in(&op),
	}
	if filterPut.in(&op) {
		req.Filters = append(req.Filters, pb.WatchCreateRequest_NOPUT)
	}
	if filterDelete.in(&op) {
		req.Filters = append(req.Filters, pb.WatchCreateRequest_NODELETE)
	}
	return WatchOptions{Request: req, CreatedNotify: createdNotify.in(&op), LogBacklog: logBacklog.in(&op)}
}

// closedWatcher is a workaround for OpWatch, which only 3.7 has. The Watch of a closed
// watcher builds and checks the Op, and goes no further.
var closedWatcher = sync.OnceValue(func() clientv3.Watcher {
	w := clientv3.NewWatchFromWatchClient(nil, nil)
	_ = w.Close()
	return w
})

// An opFlag is the index of a private bool in an Op, or nil if this release lacks it.
// Workaround: these have no getters before 3.7, and logBacklog has none there either.
type opFlag []int

var (
	progressNotify = flagSetBy(clientv3.WithProgressNotify())
	createdNotify  = flagSetBy(clientv3.WithCreatedNotify())
	prevKV         = flagSetBy(clientv3.WithPrevKV())
	fragment       = flagSetBy(clientv3.WithFragment())
	filterPut      = flagSetBy(clientv3.WithFilterPut())
	filterDelete   = flagSetBy(clientv3.WithFilterDelete())
	logBacklog     = flagNamed("watchBufLogEnabled")
)

func flagSetBy(opt clientv3.OpOption) opFlag {
	var op clientv3.Op
	opt(&op)
	for field, value := range reflect.ValueOf(op).Fields() {
		if value.Kind() == reflect.Bool && value.Bool() {
			return field.Index
		}
	}
	return nil
}

func flagNamed(name string) opFlag {
	field, _ := reflect.TypeFor[clientv3.Op]().FieldByName(name)
	return field.Index
}

func (f opFlag) in(op *clientv3.Op) bool {
	return f != nil && reflect.ValueOf(op).Elem().FieldByIndex(f).Bool()
}

// WatchResponse returns a response with this header and these events.
func WatchResponse(header *pb.ResponseHeader, events []*mvccpb.Event) (resp clientv3.WatchResponse) {
	setHeader(&resp.Header, header)
	if same, ok := any(events).([]*clientv3.Event); ok {
		resp.Events = same
	} else if len(events) > 0 {
		// Before 3.7, Event is a type of its own.
		resp.Events = make([]*clientv3.Event, len(events))
		for i, event := range events {
			resp.Events[i] = (*clientv3.Event)(event)
		}
	}
	return resp
}

// setHeader fills WatchResponse.Header, which is a value before 3.7.
func setHeader[H any](field *H, header *pb.ResponseHeader) {
	if pointer, ok := any(field).(**pb.ResponseHeader); ok {
		*pointer = header
	} else if header != nil {
		*field = *any(header).(*H)
	}
}

// noCancelReason stands in for WatchResponse.CancelReason, which 3.7 made public.
type (
	noCancelReason    struct{ cancelReasonField }
	cancelReasonField struct{ CancelReason string }
)

// FailedWatchResponse returns a watch's last response, whose Err is err.
func FailedWatchResponse(err error) clientv3.WatchResponse {
	if sentinel, ok := err.(rpctypes.EtcdError); ok { //nolint:errorlint // Only the bare value can be rebuilt from its text.
		resp := struct {
			clientv3.WatchResponse
			noCancelReason
		}{WatchResponse: WatchResponse(&pb.ResponseHeader{}, nil)}
		resp.Canceled, resp.CancelReason = true, sentinel.Error()
		if errors.Is(resp.Err(), sentinel) {
			return resp.WatchResponse
		}
	}
	// Workaround: Err takes any other error from a private field, which only clientv3's
	// watcher sets. So have one fail to open its stream with err, and take its response.
	w := clientv3.NewWatchFromWatchClient(&failingWatchClient{err}, nil)
	defer func() { _ = w.Close() }()
	return <-w.Watch(context.Background(), "")
}

type failingWatchClient struct{ err error }

func (f *failingWatchClient) Watch(context.Context, ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	err := f.err
	f.err = errors.New(err.Error()) // clientv3 retries some statuses, but never a plain error
	return nil, err
}

// ModRevision returns the revision of an event, or zero if it has no key.
// Before 3.7 these messages have no getters.
func ModRevision(event *mvccpb.Event) int64 {
	if event == nil || event.Kv == nil {
		return 0
	}
	return event.Kv.ModRevision
}
