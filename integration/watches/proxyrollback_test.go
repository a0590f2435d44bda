package watches

import (
	"testing"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// The client's stream stays open, and the restored member knows nothing of its token.
func TestARollbackBehindGRPCProxyEndsAWatchWithAuthOn(t *testing.T) {
	cluster.Long(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	path := c.CopyFolders()
	cli := subject.Start(t, through(c, c.StartGRPCProxy().Endpoint()))
	watch := watchPast(t, c, cli)
	c.RestoreFolders(path)
	expectClusterChanged(t, watch, "rolled back")
}
