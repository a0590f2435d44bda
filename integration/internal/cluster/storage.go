package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/testbed"
)

// These faults leave a member answering gRPC and believing in its leader, while it
// completes no work. A member takes one of them at a time, and Kill ends it.

// HangDisk blocks the member's every fsync and fdatasync, and then sends it a
// request that must be synced and changes nothing. A leader is then replaced.
//
// It needs Config.Fsync. It also needs strace and the right to attach it, and
// without those returns an error that is [errors.ErrUnsupported].
func (m *Member) HangDisk() error {
	c := m.cluster
	if !c.Config.Fsync {
		return errors.New("hanging a disk: the cluster was started without Config.Fsync")
	}
	m.releaseStorage()
	strace, err := exec.LookPath("strace")
	if err != nil {
		return fmt.Errorf("%w: a hung disk needs strace: %w", errors.ErrUnsupported, err)
	}
	tracer, err := c.Run(m.Name+"-strace", strace, []string{
		"-f", "-p", strconv.Itoa(m.PID()), "-o", os.DevNull,
		"-e", "trace=fdatasync,fsync", "-e", "inject=fdatasync,fsync:delay_enter=600s",
	})
	if err != nil {
		return err
	}
	if err := awaitLogged(tracer, " attached", 0); err != nil {
		tracer.Kill()
		return fmt.Errorf("%w: a hung disk needs strace, which cannot attach: %w", errors.ErrUnsupported, err)
	}

	ctx, cancel := context.WithCancel(context.Background())
	var request sync.WaitGroup
	request.Go(func() { _, _ = m.Client().Delete(ctx, "\xffabsent") })
	m.holdStorage(testbed.Absent, func() {
		tracer.Kill() // the kernel detaches it, and the blocked calls go on
		cancel()
		request.Wait()
	})
	return nil
}

// ReleaseDisk undoes HangDisk.
func (m *Member) ReleaseDisk() { m.releaseStorage() }

const (
	// BallastKey is the key that LockBackend writes.
	BallastKey = "\xffballast"
	// ballastSize makes a snapshot larger than snapshotWindow and the server's buffers.
	ballastSize    = 512 << 10
	snapshotWindow = 64 << 10
)

// LockBackend starts a defragmentation that cannot finish, because a snapshot is
// left unread. The member then reads and applies nothing, but stays in raft, so a
// leader stays the leader. It first writes BallastKey, which takes a quorum.
func (m *Member) LockBackend() error {
	m.releaseStorage()
	release, err := m.lockBackend()
	if err != nil {
		return fmt.Errorf("locking the backend of %v: %w", m, err)
	}
	m.holdStorage(testbed.Stuck, release)
	return nil
}

func (m *Member) lockBackend() (release func(), err error) {
	c := m.cluster
	ctx, cancel := c.Patiently()
	defer cancel()
	// Each copy would stay in the log, which a member has to read when it restarts.
	found, err := m.Client().Get(ctx, BallastKey, clientv3.WithCountOnly())
	if err == nil && found.Count == 0 {
		_, err = m.Client().Put(ctx, BallastKey, strings.Repeat("x", ballastSize))
	}
	if err != nil {
		return nil, err
	}

	// This option also keeps the window from growing.
	reader, err := c.Dial([]string{m.DirectEndpoint()}, grpc.WithInitialWindowSize(snapshotWindow))
	if err != nil {
		return nil, err
	}
	closeReader := func() { _ = reader.Close() }
	defer context.AfterFunc(ctx, closeReader)()
	snapshot, err := pb.NewMaintenanceClient(reader.ActiveConnection()).Snapshot(reader.Ctx(), &pb.SnapshotRequest{})
	if err == nil {
		_, err = snapshot.Recv()
	}
	if err != nil {
		closeReader()
		return nil, err
	}

	const holdsLocks = `"msg":"defragmenting"`
	before := timesLogged(m.Process(), holdsLocks)
	defragCtx, stop := context.WithCancel(context.Background())
	var defrag sync.WaitGroup
	defrag.Go(func() {
		_, _ = pb.NewMaintenanceClient(m.Client().ActiveConnection()).Defragment(defragCtx, &pb.DefragmentRequest{})
	})
	release = func() {
		closeReader()
		stop() // the member finishes all the same
		defrag.Wait()
	}
	if err := awaitLogged(m.Process(), holdsLocks, before); err != nil {
		release()
		return nil, err
	}
	return release, nil
}

// UnlockBackend undoes LockBackend. Cluster.Leader waits for the member to catch up.
func (m *Member) UnlockBackend() { m.releaseStorage() }

func (m *Member) holdStorage(fault testbed.Faults, release func()) {
	m.mu.Lock()
	m.release = func() {
		m.Unmark(fault)
		release()
	}
	m.mu.Unlock()
	m.cluster.OnClose(m.releaseStorage)
	m.Mark(fault)
}

func (m *Member) releaseStorage() {
	m.mu.Lock()
	release := m.release
	m.release = nil
	m.mu.Unlock()
	if release != nil {
		release()
	}
}

func timesLogged(p *testbed.Process, text string) int {
	log, _ := p.Log() // a log that cannot be read fails the wait for its text
	return strings.Count(log, text)
}

// awaitLogged waits until text is in p's log more often than before.
func awaitLogged(p *testbed.Process, text string, before int) error {
	return p.Await(func() error {
		if timesLogged(p, text) <= before {
			return fmt.Errorf("%s is not in its log", text)
		}
		return nil
	})
}
