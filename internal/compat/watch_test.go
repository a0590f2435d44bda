package compat_test

import (
	"errors"
	"fmt"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

func TestParseWatchMakesTheRequestThatClientv3Sends(t *testing.T) {
	sent := make(chan *pb.WatchCreateRequest, 1)
	cfg := etcdtest.StartInMemory(t, func(_ string, _ int, stream grpc.ServerStream) error {
		var req pb.WatchRequest
		if err := stream.RecvMsg(&req); err != nil {
			return err
		}
		sent <- req.GetCreateRequest()
		_ = stream.SendMsg(&pb.WatchResponse{Header: &pb.ResponseHeader{}, Created: true})
		<-stream.Context().Done()
		return nil
	}).Config()
	for i, opts := range [][]clientv3.OpOption{
		nil,
		{clientv3.WithPrefix()},
		{clientv3.WithFromKey(), clientv3.WithRev(7)},
		{clientv3.WithPrefix(), clientv3.WithFromKey()}, // which OpGet would refuse
		{clientv3.WithRange("z")},
		{clientv3.WithProgressNotify()},
		{clientv3.WithPrevKV()},
		{clientv3.WithFragment()},
		{clientv3.WithFilterPut()},
		{clientv3.WithFilterDelete()},
		{clientv3.WithFilterDelete(), clientv3.WithFilterPut()},
	} {
		connect(t, cfg).Watch(t.Context(), "k", opts...)
		got, want := compat.ParseWatch("k", opts...), <-sent
		if got.Request.String() != want.String() || got.CreatedNotify || got.LogBacklog {
			t.Errorf("options %d: got %+v, want only the request %v", i, got, want)
		}
	}
	if !compat.ParseWatch("k", clientv3.WithCreatedNotify()).CreatedNotify {
		t.Error("WithCreatedNotify went unseen")
	}
}

func TestParseWatchRefusesWhatClientv3Refuses(t *testing.T) {
	defer func() {
		if got := fmt.Sprint(recover()); got != "unexpected limit in watch" {
			t.Errorf("the panic is %s", got)
		}
	}()
	compat.ParseWatch("k", clientv3.WithLimit(1))
}

func TestWatchResponseHasTheHeaderAndTheVerySameEvents(t *testing.T) {
	header := &pb.ResponseHeader{ClusterId: 1, Revision: 9}
	events := []*mvccpb.Event{{Kv: &mvccpb.KeyValue{ModRevision: 8}}, {}}
	resp := compat.WatchResponse(header, events)
	if resp.Header.ClusterId != 1 || resp.Header.Revision != 9 || len(resp.Events) != 2 || resp.Events[0].Kv != events[0].Kv {
		t.Errorf("got %+v", resp)
	}
	if first, second := compat.ModRevision(events[0]), compat.ModRevision(events[1]); first != 8 || second != 0 {
		t.Errorf("the events' revisions are %d and %d", first, second)
	}
	if resp := compat.WatchResponse(header, nil); !resp.IsProgressNotify() || resp.Events != nil {
		t.Errorf("with no events, got %+v", resp)
	}
}

func TestWatchResponseAllocatesOnlyToConvertEvents(t *testing.T) {
	header, events := new(pb.ResponseHeader), []*mvccpb.Event{{}}
	want := 1.0
	if _, same := any(events).([]*clientv3.Event); same {
		want = 0
	}
	var resp clientv3.WatchResponse
	if got := testing.AllocsPerRun(100, func() { resp = compat.WatchResponse(header, events) }); got != want {
		t.Errorf("%v allocations for %+v, want %v", got, resp, want)
	}
}

func TestAFailedWatchResponseReturnsTheVeryError(t *testing.T) {
	for _, err := range []error{
		rpctypes.ErrPermissionDenied,
		rpctypes.ErrNoLeader,
		rpctypes.ErrFutureRev,
		errors.New("some failure"),
		status.Error(codes.ResourceExhausted, "too large"),
	} {
		if resp := compat.FailedWatchResponse(err); !resp.Canceled || resp.Err() != err { //nolint:errorlint // Identity is what is tested.
			t.Errorf("for %v, got %+v with the error %#v", err, resp, resp.Err())
		}
	}
	// clientv3's watcher retries on this code, so only the text can be kept.
	unavailable := status.Error(codes.Unavailable, "down")
	if resp := compat.FailedWatchResponse(unavailable); !resp.Canceled || fmt.Sprint(resp.Err()) != unavailable.Error() {
		t.Errorf("for %v, got %+v", unavailable, resp)
	}
}
