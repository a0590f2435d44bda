package compat

import (
	"context"
	"errors"
	"io"
	"reflect"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// This file wraps the methods that some releases lack, or declare differently.
// The wrappers are generic, so that the compiler infers the types that an older
// release has no name for.

// A Hook begins a call. It returns the context to make the call with, and a function
// that ends the call: it takes the call's error or nil, and returns the one to report.
type Hook func(context.Context) (call context.Context, end func(error) error)

// absent stands in for the methods that this release lacks. Nothing calls it, since a
// wrapper is seen only through clientv3's interface, which lacks them too.
type (
	absent        struct{ absentMethods }
	absentMethods struct{}
)

func (absentMethods) GetStream(context.Context, string, ...clientv3.OpOption) (struct{}, error) {
	return struct{}{}, errors.ErrUnsupported
}

func (absentMethods) Downgrade(context.Context, struct{}, string) (struct{}, error) {
	return struct{}{}, errors.ErrUnsupported
}

func (absentMethods) SnapshotWithVersion(context.Context) (*struct{}, error) {
	return nil, errors.ErrUnsupported
}

// HookKV returns next with hook round GetStream, which 3.7 added.
func HookKV(next clientv3.KV, hook Hook) clientv3.KV {
	all := struct {
		clientv3.KV
		absent
	}{KV: next}
	return newKV(next, hook, all.GetStream)
}

type kv[Chan any] struct {
	clientv3.KV
	hook      Hook
	getStream func(context.Context, string, ...clientv3.OpOption) (Chan, error)
}

func newKV[Chan any](next clientv3.KV, hook Hook, getStream func(context.Context, string, ...clientv3.OpOption) (Chan, error)) *kv[Chan] {
	return &kv[Chan]{next, hook, getStream}
}

func (w *kv[Chan]) GetStream(ctx context.Context, key string, opts ...clientv3.OpOption) (Chan, error) {
	call, end := w.hook(ctx)
	resp, err := w.getStream(call, key, opts...)
	return resp, end(err)
}

// HookMaintenance returns next with hook round Downgrade and SnapshotWithVersion,
// which 3.6 added. It passes the body of that snapshot through wrapBody.
func HookMaintenance(next clientv3.Maintenance, hook Hook, wrapBody func(io.ReadCloser, func(error) error) io.ReadCloser) clientv3.Maintenance {
	all := struct {
		clientv3.Maintenance
		absent
	}{Maintenance: next}
	return newMaintenance(hookedMaintenance{next, hook, wrapBody}, all.Downgrade, all.SnapshotWithVersion)
}

type hookedMaintenance struct {
	clientv3.Maintenance
	hook     Hook
	wrapBody func(io.ReadCloser, func(error) error) io.ReadCloser
}

type maintenance[Action, Downgraded, Snapshot any] struct {
	hookedMaintenance
	downgrade func(context.Context, Action, string) (Downgraded, error)
	snapshot  func(context.Context) (*Snapshot, error)
}

func newMaintenance[Action, Downgraded, Snapshot any](
	hooked hookedMaintenance,
	downgrade func(context.Context, Action, string) (Downgraded, error),
	snapshot func(context.Context) (*Snapshot, error),
) *maintenance[Action, Downgraded, Snapshot] {
	return &maintenance[Action, Downgraded, Snapshot]{hooked, downgrade, snapshot}
}

func (w *maintenance[Action, Downgraded, _]) Downgrade(ctx context.Context, action Action, version string) (Downgraded, error) {
	call, end := w.hook(ctx)
	resp, err := w.downgrade(call, action, version)
	return resp, end(err)
}

func (w *maintenance[_, _, Snapshot]) SnapshotWithVersion(ctx context.Context) (*Snapshot, error) {
	call, end := w.hook(ctx)
	resp, err := w.snapshot(call)
	if err != nil {
		return nil, end(err)
	}
	// 3.5 has no name for the response's type, so only reflection reaches its field.
	body := reflect.ValueOf(resp).Elem().FieldByName("Snapshot").Addr().Interface().(*io.ReadCloser)
	*body = w.wrapBody(*body, end)
	return resp, nil
}

// HookCluster returns next with hook round MemberList, which takes no options in
// 3.5. There is a wrapper for each signature, and only one is this release's Cluster.
func HookCluster(next clientv3.Cluster, hook Hook) clientv3.Cluster {
	if w, ok := any(&cluster{next, hook}).(clientv3.Cluster); ok {
		return w
	}
	return any(&cluster35{next, hook}).(clientv3.Cluster)
}

type cluster struct {
	clientv3.Cluster
	hook Hook
}

func (w *cluster) MemberList(ctx context.Context, opts ...clientv3.OpOption) (*clientv3.MemberListResponse, error) {
	next := any(w.Cluster).(interface {
		MemberList(context.Context, ...clientv3.OpOption) (*clientv3.MemberListResponse, error)
	})
	call, end := w.hook(ctx)
	resp, err := next.MemberList(call, opts...)
	return resp, end(err)
}

type cluster35 cluster

func (w *cluster35) MemberList(ctx context.Context) (*clientv3.MemberListResponse, error) {
	call, end := w.hook(ctx)
	resp, err := w.Cluster.MemberList(call)
	return resp, end(err)
}
