// Package etcdxtest gives a test a real etcd cluster, and faults to inflict on it.
//
//	c := etcdxtest.NewCluster(t, 3)
//	cli := c.Client()
//	c.Leader().Freeze()
//
// # The server
//
// Members are child processes that listen on loopback. They run the binary that the
// environment variable ETCD_BIN names. If it is not set, the first test builds the release
// of etcd that matches the program's clientv3 into the folder etcdxtest in
// [os.UserCacheDir]. That takes the go command and a module proxy, and a few minutes, once.
// The server enters neither the program's go.mod nor its binaries.
//
// # Failures
//
// Nothing here returns an error. What goes wrong fails the test that was given to
// [NewCluster], so, as with [testing.T.Fatal], call from that test's goroutine. A test
// that has failed shows the end of each member's log.
//
// # Systems
//
// The package has been run on Linux only. It compiles on macOS and Windows. There, the
// members outlive a test binary that is killed, and on Windows [Member.Freeze] fails.
package etcdxtest
