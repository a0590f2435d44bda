// This command prints the path of a release of etcd, for ETCD_BIN. It builds that release
// into the user's cache folder if it is not there.
//
//	go run ./integration/servers 3.6.17
package main

import (
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/etcdx/etcdx/internal/testbed/program"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: servers RELEASE, such as 3.6.17")
	}
	path, err := program.Server(strings.TrimPrefix(os.Args[1], "v")).Path(log.Printf)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(path)
}
