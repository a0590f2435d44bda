package bench

import (
	"context"
	"fmt"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx"
)

// BenchmarkClassify covers the forms in which a known error reaches a program.
// clientv3 has nothing to compare it with.
func BenchmarkClassify(b *testing.B) {
	for _, form := range []struct {
		name string
		err  error
	}{
		{"sentinel", rpctypes.ErrLeaderChanged},
		{"returned", etcdx.Wrap(rpctypes.ErrLeaderChanged)},
		{"annotated", fmt.Errorf("saving: %w", etcdx.Wrap(rpctypes.ErrLeaderChanged))},
		{"status", rpctypes.ErrGRPCLeaderChanged},
		{"deadline", context.DeadlineExceeded},
	} {
		b.Run("error="+form.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if etcdx.Classify(form.err) == etcdx.ClassUnknown {
					b.Fatalf("%v is not known", form.err)
				}
			}
		})
	}
}
