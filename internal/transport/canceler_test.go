package transport

import (
	"context"
	"testing"
	"testing/synctest"
)

func TestACancelerEndsOnlyTheCallThatItIsServing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c canceler
		for _, how := range []string{"not at all", "parent", "not at all", "cancel", "parent beforehand", "not at all"} {
			parent, endParent := context.WithCancel(t.Context())
			if how == "parent beforehand" {
				endParent()
			}
			child, stop := context.WithCancel(c.begin(parent))
			switch how {
			case "parent":
				endParent()
			case "cancel":
				c.cancel()
			}
			synctest.Wait()
			if ended := child.Err() != nil; ended != (how != "not at all") {
				t.Errorf("ended by %s: got %v", how, child.Err())
			}
			stop()
			c.end()
			endParent()
		}
	})
}
