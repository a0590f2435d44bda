//go:build !unix

package child

import (
	"errors"
	"fmt"
	"runtime"
)

// Freeze fails with [errors.ErrUnsupported].
func (p *Process) Freeze() error {
	return fmt.Errorf("%w: freezing a process takes SIGSTOP, which %s does not have", errors.ErrUnsupported, runtime.GOOS)
}

// Thaw has nothing to undo.
func (p *Process) Thaw() {}
