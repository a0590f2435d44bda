// Package failover tests that calls, watches and leases carry on when a member goes bad,
// the leader changes, or an address comes to lead to another cluster.
package failover
