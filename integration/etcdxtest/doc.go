// Package etcdxtest tests the package of that name against real etcd. How it builds the
// server is tested in internal/testbed/program.
package etcdxtest
