package forward

import (
	"context"
	"io"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/balancer"
)

// Maintenance returns next with its errors passed through finish.
func Maintenance(next clientv3.Maintenance, finish Finish) clientv3.Maintenance {
	return &maintenance{next, finish}
}

type maintenance struct {
	clientv3.Maintenance
	Finish
}

func (w *maintenance) AlarmList(ctx context.Context) (*clientv3.AlarmResponse, error) {
	call := begin(ctx)
	resp, err := w.Maintenance.AlarmList(call)
	return resp, w.end(call, err)
}

func (w *maintenance) AlarmDisarm(ctx context.Context, m *clientv3.AlarmMember) (*clientv3.AlarmResponse, error) {
	call := begin(ctx)
	resp, err := w.Maintenance.AlarmDisarm(call, m)
	return resp, w.end(call, err)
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
	call := begin(ctx)
	resp, err := w.Maintenance.MoveLeader(call, transfereeID)
	return resp, w.end(call, err)
}

func (w *maintenance) Downgrade(ctx context.Context, action clientv3.DowngradeAction, version string) (*clientv3.DowngradeResponse, error) {
	call := begin(ctx)
	resp, err := w.Maintenance.Downgrade(call, action, version)
	return resp, w.end(call, err)
}

func (w *maintenance) SnapshotWithVersion(ctx context.Context) (*clientv3.SnapshotResponse, error) {
	call := begin(ctx)
	resp, err := w.Maintenance.SnapshotWithVersion(call)
	if err != nil {
		return nil, w.end(call, err)
	}
	resp.Snapshot = &snapshot{resp.Snapshot, w.Finish, call}
	return resp, nil
}

func (w *maintenance) Snapshot(ctx context.Context) (io.ReadCloser, error) {
	call := begin(ctx)
	body, err := w.Maintenance.Snapshot(call) //nolint:staticcheck // Programs still call it.
	if err != nil {
		return nil, w.end(call, err)
	}
	return &snapshot{body, w.Finish, call}, nil
}

type snapshot struct {
	io.ReadCloser
	finish Finish
	call   *balancer.Call
}

func (s *snapshot) Read(p []byte) (int, error) {
	n, err := s.ReadCloser.Read(p)
	return n, s.finish.end(s.call, err)
}
