package etcdx

import (
	"context"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

func TestStreamsThatFailTogetherAreNotReopenedTogether(t *testing.T) {
	pauses := make(map[time.Duration]bool)
	for range 10 {
		pauses[new(backoff).after(io.EOF, longestPause)] = true
	}
	if len(pauses) < 5 {
		t.Errorf("10 streams paused for %v", pauses)
	}
}

func TestReconnectsAreSpreadOutAndUnderTwoSecondsApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dials := make(chan time.Time, 100)
		refuse := grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			dials <- time.Now()
			return nil, io.EOF
		})
		cli, err := New(clientv3.Config{Endpoints: []string{"127.0.0.1:2379"}, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{refuse}})
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = cli.Close() }()
		cli.ActiveConnection().Connect()

		for range 10 { // until the pauses have stopped growing
			<-dials
		}
		pauses, last := make(map[time.Duration]bool), <-dials
		for range 10 {
			now := <-dials
			if now.Sub(last) >= 2*time.Second {
				t.Errorf("the client waited %v to dial again", now.Sub(last))
			}
			pauses[now.Sub(last)], last = true, now
		}
		if len(pauses) < 5 {
			t.Errorf("10 pauses took %v", pauses)
		}
	})
}
