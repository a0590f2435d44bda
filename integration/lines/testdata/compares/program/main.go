// This program has one == of its own, and others in a dependency. The README's
// command must find all that could be about etcd.
package main

import (
	"context"
	"fmt"

	"example.com/store"
	_ "example.com/store/cache"
	_ "example.com/store/lock"
	_ "example.com/store/unrelated"

	"github.com/etcdx/etcdx"
)

func main() {
	_, err := etcdx.NewFromURLs(nil)
	fmt.Println(store.Compacted(err), err == context.DeadlineExceeded)
}
