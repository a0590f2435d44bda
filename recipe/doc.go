// Package recipe has four loops that programs on etcd otherwise write by hand.
//
//   - [ListWatch] keeps a copy of the keys under a prefix.
//   - [Register] keeps a key in etcd while the program runs.
//   - [Campaign] elects a leader.
//   - [Once] commits a transaction at most once, through lost replies.
//
// Give them a client from etcdx.New. They go through its KV, Watcher and Lease
// fields, so put a namespace on all three. With auth on, the user needs
// permission only on the keys that a recipe is given.
package recipe
