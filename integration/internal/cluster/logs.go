package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// How much of each log LogTails shows.
const (
	tailLines = 20
	tailWidth = 300
)

func (c *Cluster) openLog(name string) (*os.File, error) {
	path := c.path(name + ".log")
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Contains(c.logs, path) {
		c.logs = append(c.logs, path)
	}
	return os.OpenFile(path, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
}

// Log returns all that the member has logged, over all of its runs.
func (m *Member) Log() (string, error) {
	log, err := os.ReadFile(m.cluster.path(m.Name + ".log"))
	return string(log), err
}

// timesLogged counts text in the log of the processes with this name.
func (c *Cluster) timesLogged(name, text string) int {
	log, _ := os.ReadFile(c.path(name + ".log")) // there is none before the first run
	return strings.Count(string(log), text)
}

// awaitLogged waits until text is in p's log more often than before.
func (c *Cluster) awaitLogged(p *process, text string, before int) error {
	return p.await(func() error {
		if c.timesLogged(p.name, text) == before {
			return fmt.Errorf("%s is not in its log", text)
		}
		return nil
	})
}

// LogTails returns the last lines that each of the cluster's processes logged.
func (c *Cluster) LogTails() string {
	c.mu.Lock()
	paths := slices.Clone(c.logs)
	c.mu.Unlock()

	var b strings.Builder
	for _, path := range paths {
		fmt.Fprintf(&b, "--- end of %s\n", filepath.Base(path))
		log, err := os.ReadFile(path)
		if err != nil {
			fmt.Fprintln(&b, err)
			continue
		}
		lines := strings.Split(strings.TrimSpace(string(log)), "\n")
		for _, line := range lines[max(len(lines)-tailLines, 0):] {
			fmt.Fprintf(&b, "%.*s\n", tailWidth, line)
		}
	}
	return b.String()
}
