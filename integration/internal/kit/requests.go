package kit

import (
	"testing"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

// AnyMethod has CountRequests count every call and stream.
const AnyMethod = ""

// Requests counts the gRPC calls and streams of one method that members receive,
// from the harness too. A member must be running whenever it is asked.
type Requests struct {
	t       testing.TB
	labels  []string
	members []*cluster.Member
	before  map[*cluster.Member]int
}

// CountRequests starts to count a method, which is named without its service.
func CountRequests(t testing.TB, method string, members ...*cluster.Member) *Requests {
	t.Helper()
	r := &Requests{t: t, members: members, before: make(map[*cluster.Member]int)}
	if method != AnyMethod {
		r.labels = []string{"grpc_method", method}
	}
	for _, m := range members {
		r.before[m] = r.At(m)
	}
	return r
}

// At returns the count of one member.
func (r *Requests) At(m *cluster.Member) int {
	r.t.Helper()
	n, err := m.Metric("grpc_server_started_total", r.labels...)
	Check(r.t, err)
	return int(n) - r.before[m]
}

// Total returns the count of all members.
func (r *Requests) Total() (n int) {
	r.t.Helper()
	for _, m := range r.members {
		n += r.At(m)
	}
	return n
}
