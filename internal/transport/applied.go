package transport

import (
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// mayHaveApplied reports whether an attempt that was sent, and failed with err, may have
// taken effect. Some refusals prove that it did not only together with the request.
func (r *request) mayHaveApplied(err error) bool {
	switch v := errclass.Inspect(err); {
	case errclass.ReadOnly(r.method, r.req):
		return false
	case v.MaybeApplied():
		return true
	case v.KnownText() == errclass.TooLargeText:
		return !r.exceedsOwnLimit(err) // a proxy may say the same of the reply
	case r.method == compat.MethodMemberPromote:
		// A follower sends it to the leader again and again, until it gets one of these.
		return errclass.Is(err, rpctypes.ErrNoLeader, rpctypes.ErrMemberLearnerNotReady, rpctypes.ErrMemberNotLearner, rpctypes.ErrMemberNotFound)
	default:
		return false
	}
}

// exceedsOwnLimit reports whether err names the size of this request, and this client's limit.
func (r *request) exceedsOwnLimit(err error) bool {
	req, ok := r.req.(protoadapt.MessageV1)
	if !ok {
		return false
	}
	size, limit := proto.Size(protoadapt.MessageV2Of(req)), findOption[grpc.MaxSendMsgSizeCallOption](r.opts).MaxSendMsgSize
	return strings.Contains(err.Error(), fmt.Sprintf("(%d vs. %d)", size, limit))
}
