package transport

import (
	"fmt"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// mayHaveApplied reports whether the attempt that has just returned err may have taken effect.
// Nothing else decides that, and it says no only with proof.
func (x *invocation) mayHaveApplied(err error) bool {
	anySucceeded, failures := x.call.Requests()
	switch {
	case errclass.ReadOnly(x.method, x.req), x.own != nil: // etcdx's own login may share the record of the program's write, and must not mark it
		return false
	case err == nil, anySucceeded: // the call may go on to another request, as AlarmDisarm does
		return true
	case slices.ContainsFunc(failures, x.leavesDoubt):
		return true
	case x.call.Seen() && x.call.Conn() == nil: // the picker held it to the end
		return false
	default:
		return x.leavesDoubt(err)
	}
}

// leavesDoubt reports whether a request that was sent, and failed with err, may have taken
// effect. For some errors the answer also depends on the request's method or size.
func (x *invocation) leavesDoubt(err error) bool {
	switch v := errclass.Inspect(err); {
	case v.MaybeApplied():
		return true
	case v.KnownText() == errclass.TooLargeText:
		return !x.exceedsOwnLimit(err) // a proxy may say the same of the reply
	case x.method == compat.MethodMemberPromote:
		// A follower forwards MemberPromote to the leader repeatedly, until it gets one of these
		// errors. So an earlier try may have been applied.
		return errclass.Is(err, rpctypes.ErrNoLeader, rpctypes.ErrMemberLearnerNotReady, rpctypes.ErrMemberNotLearner, rpctypes.ErrMemberNotFound)
	default:
		return false
	}
}

// exceedsOwnLimit reports whether err names the size of this request, and this client's limit.
func (x *invocation) exceedsOwnLimit(err error) bool {
	req, ok := x.req.(protoadapt.MessageV1)
	if !ok {
		return false
	}
	size, limit := proto.Size(protoadapt.MessageV2Of(req)), findOption[grpc.MaxSendMsgSizeCallOption](x.opts).MaxSendMsgSize
	return strings.Contains(err.Error(), fmt.Sprintf("(%d vs. %d)", size, limit))
}
