package etcdx

import (
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

func TestOnlyAWatchThatAsksForItLogsItsBacklog(t *testing.T) {
	op := clientv3.OpWatch("key", clientv3.WithPrefix(), clientv3.WithWatchBufLog())
	if !logsBacklog(op) || logsBacklog(clientv3.OpWatch("key", clientv3.WithPrefix())) {
		t.Error("WithWatchBufLog is not told from its absence")
	}
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.InfoLevel)
		blocked := (&watcher{c: &client{cfg: clientv3.Config{Logger: zap.New(core)}}}).backlogLogger(op)
		for _, waited := range []time.Duration{time.Millisecond, time.Second} {
			for range 10 {
				time.Sleep(time.Second)
				blocked(1, waited)
			}
		}
		if logs.Len() != 2 {
			t.Errorf("got %v, want no line for 10 s of a prompt reader and two for 10 s of a slow one", logs.All())
		}
	})
}
