package testbed

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
)

// How much of each log LogTails shows.
const (
	tailLines = 20
	tailWidth = 300
)

func (c *Cluster) openLog(name string) (*os.File, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Contains(c.logs, name) {
		c.logs = append(c.logs, name)
	}
	return os.OpenFile(c.Path(name+".log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
}

func (c *Cluster) readLog(name string) (string, error) {
	log, err := os.ReadFile(c.Path(name + ".log"))
	return string(log), err
}

// Log returns all that the member has logged, over all of its runs.
func (m *Member) Log() (string, error) { return m.cluster.readLog(m.Name) }

// LogTails returns the last lines that each of the cluster's processes logged.
func (c *Cluster) LogTails() string {
	c.mu.Lock()
	names := slices.Clone(c.logs)
	c.mu.Unlock()

	var b strings.Builder
	for _, name := range names {
		fmt.Fprintf(&b, "--- end of %s.log\n", name)
		log, err := c.readLog(name)
		if err != nil {
			fmt.Fprintln(&b, err)
			continue
		}
		lines := strings.Split(strings.TrimSpace(log), "\n")
		for _, line := range lines[max(len(lines)-tailLines, 0):] {
			fmt.Fprintf(&b, "%.*s\n", tailWidth, line)
		}
	}
	return b.String()
}

// complaint finds in the log of a process that has ended the line that says why. What etcd's
// flag parser or a panic has to say is the first line that is not JSON, and a usage text or
// a stack follows it. Otherwise it is the last entry with an error, or the last of all.
func complaint(log string) string {
	var last, lastError string
	for line := range strings.Lines(strings.TrimSpace(log)) {
		var entry struct{ Msg, Error string }
		if json.Unmarshal([]byte(line), &entry) != nil {
			return strings.TrimSpace(line)
		}
		if last = entry.Msg; entry.Error != "" {
			lastError = entry.Msg + ": " + entry.Error
		}
	}
	if lastError != "" {
		return lastError
	}
	return last
}
