//go:build !linux

package child

import "syscall"

// Only Linux has a parent-death signal. Elsewhere, children outlive a parent
// that is killed.
func dieWithParent() *syscall.SysProcAttr { return nil }

func awaitStopped(int) {}
