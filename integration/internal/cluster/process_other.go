//go:build !linux

package cluster

import (
	"errors"
	"syscall"
	"time"
)

// Only Linux has a parent-death signal. Elsewhere, children outlive a parent
// that dies without calling Close.
func dieWithParent() *syscall.SysProcAttr { return nil }

func awaitStopped(int) {}

func cpuTime(int) (time.Duration, error) { return 0, errors.ErrUnsupported }
