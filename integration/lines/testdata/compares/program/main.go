// This program has one == of its own, and one in a dependency. The README's
// command must find both.
package main

import (
	"context"
	"fmt"

	"example.com/store"

	"github.com/etcdx/etcdx"
)

func main() {
	_, err := etcdx.NewFromURLs(nil)
	fmt.Println(store.Compacted(err), err == context.DeadlineExceeded)
}
