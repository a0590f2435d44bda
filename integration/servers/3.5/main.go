// This command is etcd 3.5, for the integration tests to run through ETCD_BIN.
// It is a module of its own because a build can hold only one etcd release.
//
//	GOWORK=off go build -o etcd-3.5 .
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() { etcdmain.Main(os.Args) }
