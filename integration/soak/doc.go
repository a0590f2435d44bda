// Package soak runs writers, watchers, lock holders and the recipes against three
// members with TLS and auth, under random faults, and checks that etcdx hid no loss.
//
// The history must be linearizable, with a write counted as failed only where MaybeApplied
// said no. No write may be applied twice, no event missed, no lock held twice, and no memory
// leaked. To see it fail, make deliverEvents in internal/watch resume one revision late.
//
// Without -duration it needs ETCDX_TEST_LONG=1.
//
//	go test -race ./integration/soak    # one round, about 30 s
//	go test -race ./integration/soak -v -timeout 20m -duration 15m
//	go test -race ./integration/soak -v -seed 7
//	go test ./integration/soak -v -election 500ms
//	go test ./integration/soak -v -election 5s
//	go test ./integration/soak -v -starve 2    # on one thread, beside two that spin
//	go test ./integration/soak -v -jwt
//	ETCD_GRPC_PROXY=1 go test ./integration/soak -v    # without auth
//
// A run is a series of rounds on the same clients. Each round has every kind of
// fault and keys of its own, and is checked and forgotten before the next, so a
// long run needs no more memory than a short one. The seed fixes the faults and
// each worker's choices, but not how they interleave.
package soak
