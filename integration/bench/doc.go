// Package bench measures what etcdx costs beside plain clientv3, against servers
// in processes of their own and with no proxy between, unless it is to add a delay.
//
// Run it with scripts/bench, which alternates the clients and prints benchstat's
// tables. The script gives each client a fresh process, because the runtime
// reuses what earlier goroutines left, and that would flatter whichever came
// second in a memory figure.
package bench
