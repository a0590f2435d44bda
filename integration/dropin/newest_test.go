package dropin

import (
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
)

// These tests use names that clientv3 has only from 3.7, and so cannot be in
// package compat.

func TestCompatSeesWithWatchBufLog(t *testing.T) {
	if !compat.ParseWatch("k", clientv3.WithWatchBufLog()).LogBacklog || compat.ParseWatch("k").LogBacklog {
		t.Error("LogBacklog does not follow WithWatchBufLog")
	}
}

func TestCompatUsesTheFieldsThatTheNewestClientHas(t *testing.T) {
	var cfg clientv3.Config
	if compat.SetToken(&cfg, "t"); cfg.Token != "t" || cfg.DialOptions != nil {
		t.Errorf("SetToken made %+v", cfg)
	}
	if got := compat.ClientToken(&clientv3.Client{Token: "t"}); got != "t" {
		t.Errorf("the client's token is %q", got)
	}
	if resp := compat.FailedWatchResponse(rpctypes.ErrNoLeader); resp.CancelReason != rpctypes.ErrNoLeader.Error() || resp.Header == nil {
		t.Errorf("the last response is %+v", resp)
	}
}

func TestCompatHasTheNewestClientsTexts(t *testing.T) {
	for _, pair := range [][2]string{
		{compat.TokenAndUserText, clientv3.ErrMutuallyExclusiveCfg.Error()},
		{compat.MethodRangeStream, pb.KV_RangeStream_FullMethodName},
		{compat.ErrGRPCNotSupportedForLearner.Error(), rpctypes.ErrGRPCNotSupportedForLearner.Error()},
		{compat.ErrGRPCClusterIDMismatch.Error(), rpctypes.ErrGRPCClusterIDMismatch.Error()},
		{compat.ErrGRPCInvalidClientAPIVersion.Error(), rpctypes.ErrGRPCInvalidClientAPIVersion.Error()},
		{compat.ErrGRPCInvalidSortOption.Error(), rpctypes.ErrGRPCInvalidSortOption.Error()},
	} {
		if pair[0] != pair[1] {
			t.Errorf("got %q, want %q", pair[0], pair[1])
		}
	}
}
