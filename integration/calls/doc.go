// Package calls tests where and when etcdx sends a call: on a healthy cluster, in a
// crowd of clients, and with no quorum. The tests count requests and round trips.
// Speed is for the benchmarks.
package calls
