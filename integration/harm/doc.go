// Package harm tests that etcdx, with its default settings, does no harm that
// clientv3 would not: to who the client is, to the parts that a program hands to
// gRPC, to the server, and to the truth of its answers.
package harm
