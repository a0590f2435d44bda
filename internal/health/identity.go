package health

import (
	"cmp"
	"time"
)

// confirmations is how many answers in a row must show a new cluster on a connection that
// had another. A gateway may have one stray behind it.
const confirmations = 8

// A Header is what a response says of its sender. A field that it lacks is zero.
type Header struct{ Cluster, Member, Term uint64 }

// An Identity is what the headers on one connection have shown.
type Identity struct {
	// Header has the cluster, the first member that answered, and the highest term.
	Header
	// Gateway is set once different members have answered.
	Gateway bool
	// NewTermAt is when the term was last seen to rise, or zero.
	NewTermAt time.Time

	asked      bool   // it has answered a request for its cluster, if only with a refusal
	named      bool   // a probe, and not only a call, has shown its cluster
	rival      uint64 // another cluster, which has given the latest rivalCount answers
	rivalCount int
}

// Expects reports whether a response with this header would leave id unchanged, so that the
// caller need not record it.
func (id *Identity) Expects(h Header) bool { return h.Cluster == 0 || h == id.Header && !id.disputed() }

func (id *Identity) disputed() bool { return id.rivalCount > 0 }

func (id *Identity) hear(h Header, now time.Time) {
	if h.Cluster == 0 {
		return
	}
	if id.Cluster != 0 && h.Cluster != id.Cluster {
		if h.Cluster != id.rival {
			id.rival, id.rivalCount = h.Cluster, 0
		}
		id.rivalCount++
		if id.rivalCount < confirmations {
			return
		}
		id.Header = Header{}
	}
	first := cmp.Or(id.Member, h.Member)
	if h.Member != 0 && h.Member != first {
		id.Gateway = true
	}
	if id.Term != 0 && h.Term > id.Term {
		id.NewTermAt = now
	}
	id.Header, id.rivalCount = Header{h.Cluster, first, max(h.Term, id.Term)}, 0
}

// Admits reports whether a response from this cluster is for a client of own. Either
// may be zero, which is unknown: grpc-proxy leaves it out of some responses.
func Admits(own, cluster uint64) bool { return own == 0 || cluster == 0 || cluster == own }
