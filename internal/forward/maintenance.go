package forward

import (
	"context"
	"io"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
)

// Maintenance returns next with its errors passed through finish.
func Maintenance(next clientv3.Maintenance, finish Finish) clientv3.Maintenance {
	return &maintenance{compat.HookMaintenance(next, finish.hook, newSnapshot), finish}
}

type maintenance struct {
	clientv3.Maintenance
	Finish
}

func (w *maintenance) AlarmList(ctx context.Context) (*clientv3.AlarmResponse, error) {
	return call0(ctx, w.Finish, w.Maintenance.AlarmList)
}

func (w *maintenance) AlarmDisarm(ctx context.Context, m *clientv3.AlarmMember) (*clientv3.AlarmResponse, error) {
	return call1(ctx, w.Finish, w.Maintenance.AlarmDisarm, m)
}

func (w *maintenance) Defragment(ctx context.Context, endpoint string) (*clientv3.DefragmentResponse, error) {
	call := begin(ctx)
	call.Endpoint = endpoint
	resp, err := w.Maintenance.Defragment(call, endpoint)
	return resp, w.end(call, err)
}

func (w *maintenance) Status(ctx context.Context, endpoint string) (*clientv3.StatusResponse, error) {
	call := begin(ctx)
	call.Endpoint = endpoint
	resp, err := w.Maintenance.Status(call, endpoint)
	return resp, w.end(call, err)
}

func (w *maintenance) HashKV(ctx context.Context, endpoint string, rev int64) (*clientv3.HashKVResponse, error) {
	call := begin(ctx)
	call.Endpoint = endpoint
	resp, err := w.Maintenance.HashKV(call, endpoint, rev)
	return resp, w.end(call, err)
}

func (w *maintenance) MoveLeader(ctx context.Context, transfereeID uint64) (*clientv3.MoveLeaderResponse, error) {
	return call1(ctx, w.Finish, w.Maintenance.MoveLeader, transfereeID)
}

func (w *maintenance) Snapshot(ctx context.Context) (io.ReadCloser, error) {
	call, end := w.hook(ctx)
	body, err := w.Maintenance.Snapshot(call) //nolint:staticcheck // Programs still call it.
	if err != nil {
		return nil, end(err)
	}
	return newSnapshot(body, end), nil
}

type snapshot struct {
	io.ReadCloser
	end func(error) error
}

func newSnapshot(body io.ReadCloser, end func(error) error) io.ReadCloser {
	return &snapshot{body, end}
}

func (s *snapshot) Read(p []byte) (int, error) {
	n, err := s.ReadCloser.Read(p)
	if err == io.EOF { // no failure, and readers compare it with ==
		return n, err
	}
	return n, s.end(err)
}
