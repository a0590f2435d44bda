package transport

import (
	"slices"
	"testing"
)

// The rig's members advertise no address.
func TestAutoSyncKeepsItsEndpointsIfTheAdvertisedOnesAreOfNoUse(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.use()
		if err := newAutoSync(r.c).sync(r.t.Context()); err == nil || !slices.Equal(r.cli.Endpoints(), []string{"a"}) {
			r.t.Errorf("got %v, and the endpoints %v", err, r.cli.Endpoints())
		}
	})
}

func TestAutoSyncAddsTheProgramsEndpointsAgainIfItsOwnFail(t *testing.T) {
	withRig(t, "ab", func(r *rig) {
		r.use()
		a := newAutoSync(r.c)
		a.seeds, a.synced = []string{"a"}, []string{"b"}
		r.cli.SetEndpoints("b")
		r.set("ab", freeze)
		if err := a.sync(r.t.Context()); err == nil || !slices.Equal(r.cli.Endpoints(), []string{"b", "a"}) {
			r.t.Errorf("got %v, and the endpoints %v", err, r.cli.Endpoints())
		}
	})
}
