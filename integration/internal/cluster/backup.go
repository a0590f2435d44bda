package cluster

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"
)

// A restore keeps the cluster's addresses and IDs, and returns once it has a leader.
// Auth must be on or off as it was at the backup.

// CopyFolders copies every voter's data folder, and returns the path to give to
// RestoreFolders. The members are frozen meanwhile, so connections stay open.
func (c *Cluster) CopyFolders() (path string, err error) {
	if path, err = os.MkdirTemp(c.dir, "backup-"); err != nil {
		return "", err
	}
	if _, err := c.Leader(); err != nil {
		return "", err
	}
	for _, m := range c.Members {
		m.Freeze()
	}
	for _, m := range c.Members {
		err = errors.Join(err, os.CopyFS(filepath.Join(path, m.Name), os.DirFS(m.dataDir())))
	}
	for _, m := range c.Members {
		m.Thaw()
	}
	if err != nil {
		return "", fmt.Errorf("copying the data folders: %w", err)
	}
	_, err = c.Leader()
	return path, err
}

// RestoreFolders kills the members, and restarts them on what CopyFolders copied.
func (c *Cluster) RestoreFolders(path string) error {
	return c.restore(func(m *Member) error {
		return os.CopyFS(m.dataDir(), os.DirFS(filepath.Join(path, m.Name)))
	})
}

// SaveSnapshot saves the leader's snapshot, and returns the path to give to
// RestoreSnapshot.
func (c *Cluster) SaveSnapshot() (path string, err error) {
	leader, err := c.Leader()
	if err != nil {
		return "", err
	}
	ctx, cancel := patiently()
	defer cancel()
	stream, err := leader.client.Snapshot(ctx) //nolint:staticcheck // clientv3 3.5 has no other.
	if err != nil {
		return "", fmt.Errorf("saving a snapshot: %w", err)
	}
	defer func() { _ = stream.Close() }()
	file, err := os.CreateTemp(c.dir, "snapshot-")
	if err != nil {
		return "", err
	}
	_, err = io.Copy(file, stream)
	return file.Name(), errors.Join(err, file.Close())
}

// RestoreSnapshot kills the members, and restarts them on what "etcdutl snapshot
// restore" makes of a snapshot. A bump above zero stands for the flags
// --bump-revision and --mark-compacted.
//
// The etcdutl is that of 3.7, so for older members the error is [errors.ErrUnsupported].
func (c *Cluster) RestoreSnapshot(path string, bump uint64) error {
	if !c.AtLeast(3, 7, 0) {
		return fmt.Errorf("%w: etcdutl 3.7 does not restore for etcd %v", errors.ErrUnsupported, c.Version)
	}
	return c.restore(func(m *Member) error {
		return snapshot.NewV3(zap.NewNop()).Restore(snapshot.RestoreConfig{
			SnapshotPath:        path,
			Name:                m.Name,
			OutputDataDir:       m.dataDir(),
			PeerURLs:            []string{m.peerURL()},
			InitialCluster:      initialCluster(c.Members),
			InitialClusterToken: c.token(),
			RevisionBump:        bump,
			MarkCompacted:       bump > 0,
		})
	})
}

func (c *Cluster) restore(fill func(*Member) error) error {
	if err := c.restartOn(fill); err != nil {
		return fmt.Errorf("restoring the cluster: %w", err)
	}
	return c.admitClients()
}
