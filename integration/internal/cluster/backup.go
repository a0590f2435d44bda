package cluster

import (
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/etcdx/etcdx/internal/testbed"
	"github.com/etcdx/etcdx/internal/testbed/program"
)

// A restore keeps the cluster's addresses and IDs, and returns once it has a leader.
// Auth must be on or off as it was at the backup.

// CopyFolders copies every voter's data folder, and returns the path to give to
// RestoreFolders. The members are frozen meanwhile, so connections stay open.
func (c *Cluster) CopyFolders() (path string, err error) {
	if path, err = os.MkdirTemp(c.Path(""), "backup-"); err != nil {
		return "", err
	}
	if _, err := c.Leader(); err != nil {
		return "", err
	}
	for _, m := range c.Members {
		m.Freeze()
	}
	for _, m := range c.Members {
		err = errors.Join(err, os.CopyFS(filepath.Join(path, m.Name), os.DirFS(m.DataDir())))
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
		return os.CopyFS(m.DataDir(), os.DirFS(filepath.Join(path, m.Name)))
	})
}

// SaveSnapshot saves the leader's snapshot, and returns the path to give to
// RestoreSnapshot.
func (c *Cluster) SaveSnapshot() (path string, err error) {
	leader, err := c.Leader()
	if err != nil {
		return "", err
	}
	ctx, cancel := c.Patiently()
	defer cancel()
	stream, err := leader.Client().Snapshot(ctx) //nolint:staticcheck // clientv3 3.5 has no other.
	if err != nil {
		return "", fmt.Errorf("saving a snapshot: %w", err)
	}
	defer func() { _ = stream.Close() }()
	file, err := os.CreateTemp(c.Path(""), "snapshot-")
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
// It builds the members' release of etcdutl. Before 3.7 the error is [errors.ErrUnsupported].
func (c *Cluster) RestoreSnapshot(path string, bump uint64) error {
	if !c.AtLeast(3, 7, 0) {
		return fmt.Errorf("%w: snapshots are restored only from 3.7 on, not for etcd %v", errors.ErrUnsupported, c.Version)
	}
	etcdutl, err := program.Release{Name: "etcdutl", Module: "go.etcd.io/etcd/etcdutl/v3", Version: c.Version.String()}.Path(log.Printf)
	if err != nil {
		return err
	}
	return c.restore(func(m *Member) error {
		said, err := exec.Command(etcdutl, "snapshot", "restore", path,
			"--name="+m.Name,
			"--data-dir="+m.DataDir(),
			"--initial-advertise-peer-urls="+m.PeerURL(),
			"--initial-cluster="+testbed.InitialCluster(c.Voters),
			"--initial-cluster-token="+c.token,
			fmt.Sprint("--bump-revision=", bump),
			fmt.Sprint("--mark-compacted=", bump > 0),
		).CombinedOutput()
		if err != nil {
			return fmt.Errorf("etcdutl: %w\n%s", err, said)
		}
		return nil
	})
}

func (c *Cluster) restore(fill func(*Member) error) error {
	if err := c.restartOn(fill); err != nil {
		return fmt.Errorf("restoring the cluster: %w", err)
	}
	return c.AdmitClients()
}
