// Package leases tests the two sides of a lease's deadline against real etcd: that a
// channel closes before its lease is freed, and that it does not close without need.
package leases
