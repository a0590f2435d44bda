// Package dropin tests that etcdx can stand in for clientv3 on a real cluster,
// and that its errors say what happened. It has no code but its tests.
package dropin
