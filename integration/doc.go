// Package integration tests etcdx against real etcd processes.
//
// It is a module of its own, so that the etcd server stays out of the module
// graph of programs that use etcdx. The server is built once into the cache folder,
// and there is nothing to install. Two environment variables vary a run:
//
//	ETCD_BIN=/path/to/etcd   run that binary instead; 3.4 and later work
//	ETCD_GRPC_PROXY=1        put etcd's grpc-proxy between clients and members
package integration
