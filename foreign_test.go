package etcdx

import (
	"context"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
)

// confirmingWatcher confirms each watch, and ends it when it is closed.
type confirmingWatcher struct {
	clientv3.Watcher
	ch chan clientv3.WatchResponse
}

func (w confirmingWatcher) Watch(context.Context, string, ...clientv3.OpOption) clientv3.WatchChan {
	created := compat.WatchResponse(&pb.ResponseHeader{Revision: 1}, nil)
	created.Created = true
	w.ch <- created
	return w.ch
}

func (w confirmingWatcher) Close() error {
	close(w.ch)
	return nil
}

// An embedded server's client has no connection, and a test's fake no context.
func TestOpenWatchTakesAClientWithNoConnection(t *testing.T) {
	for _, cli := range []*clientv3.Client{clientv3.NewCtxClient(t.Context()), {}} {
		cli.Watcher = confirmingWatcher{ch: make(chan clientv3.WatchResponse, 1)}
		if err := WaitReady(t.Context(), cli); err != nil {
			t.Error(err)
		}
		ch, err := OpenWatch(t.Context(), cli, "key", clientv3.WithCreatedNotify())
		if err != nil || !(<-ch).Created {
			t.Fatalf("got %v, want the created response", err)
		}
		_ = cli.Watcher.Close()
		if resp, open := <-ch; open {
			t.Errorf("after Close, got %+v", resp)
		}
	}
}

func TestAnEndpointThatCannotBeParsedKeepsItsPassword(t *testing.T) {
	_, err := NewFromURL("http://app:hunter%zz@127.0.0.1:1")
	if err == nil || strings.Contains(err.Error(), "hunter") || strings.Contains(err.Error(), "%zz") || !strings.Contains(err.Error(), "127.0.0.1:1") {
		t.Errorf("got %v", err)
	}
}
