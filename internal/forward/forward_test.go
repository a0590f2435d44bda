package forward

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/balancer"
)

var errFinished = errors.New("finished")

// fakeMaintenance fails Status for the endpoint "down".
type fakeMaintenance struct {
	clientv3.Maintenance
	ctx  context.Context
	resp clientv3.StatusResponse
}

func (f *fakeMaintenance) Status(ctx context.Context, endpoint string) (*clientv3.StatusResponse, error) {
	if f.ctx = ctx; endpoint == "down" {
		return nil, io.ErrClosedPipe
	}
	return &f.resp, nil
}

func (f *fakeMaintenance) Snapshot(context.Context) (io.ReadCloser, error) {
	return io.NopCloser(strings.NewReader("data")), nil
}

func TestASuccessIsPassedOnUntouched(t *testing.T) {
	type key struct{}
	next := new(fakeMaintenance)
	w := Maintenance(next, func(*balancer.Call, error) error { return errFinished })
	resp, err := w.Status(context.WithValue(t.Context(), key{}, "kept"), "up")
	if resp != &next.resp || err != nil || next.ctx.Value(key{}) != "kept" {
		t.Errorf("got %v, %v, with the context value %v", resp, err, next.ctx.Value(key{}))
	}
}

func TestAFailureIsFinishedWithTheRecordOfItsOwnCall(t *testing.T) {
	next := new(fakeMaintenance)
	var calls []*balancer.Call
	w := Maintenance(next, func(call *balancer.Call, err error) error {
		if call != balancer.CallOf(next.ctx) || call.Endpoint != "down" || !errors.Is(err, io.ErrClosedPipe) {
			t.Errorf("finishing %v with the record %p for %q", err, call, call.Endpoint)
		}
		calls = append(calls, call)
		return errFinished
	})
	ctx := t.Context()
	for range 2 {
		if _, err := w.Status(ctx, "down"); !errors.Is(err, errFinished) {
			t.Fatalf("got %v", err)
		}
		ctx = next.ctx // as a call from inside an interceptor would have it
	}
	if calls[0] == calls[1] {
		t.Error("two calls share a record")
	}
}

func TestASnapshotReadsToItsEnd(t *testing.T) {
	w := Maintenance(new(fakeMaintenance), func(*balancer.Call, error) error { return errFinished })
	body, err := w.Snapshot(t.Context()) //nolint:staticcheck // Programs still call it.
	if err != nil {
		t.Fatal(err)
	}
	if data, err := io.ReadAll(body); string(data) != "data" || err != nil {
		t.Errorf("read %q, %v", data, err)
	}
}
