package cluster

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

func cpuTime(pid int) (time.Duration, error) {
	// This is the clock that clock_getcpuclockid(3) names. /proc counts only
	// in steps of 10 ms.
	clock := int32(^pid<<3 | 2)
	var ts unix.Timespec
	if err := unix.ClockGettime(clock, &ts); err != nil {
		return 0, fmt.Errorf("reading the CPU time of process %d: %w", pid, err)
	}
	return time.Duration(ts.Nano()), nil
}
