// Package program finds etcd's programs, and builds those that are not at hand.
//
// A program is built in a module of its own, so it enters nobody's module graph. It is
// kept in the user's cache folder, where a file appears only once it is complete.
package program

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"go.etcd.io/etcd/api/v3/version"

	"github.com/etcdx/etcdx/internal/testbed/child"
)

// A Logf tells the user why they are waiting.
type Logf func(format string, args ...any)

// Etcd returns the path of the server: the one that ETCD_BIN names, or else the release
// that matches this program's clientv3.
func Etcd(logf Logf) (string, error) {
	if name := os.Getenv("ETCD_BIN"); name != "" {
		path, err := exec.LookPath(name)
		if err != nil {
			return "", fmt.Errorf("ETCD_BIN must name an etcd binary, or be unset to have one built: %w", err)
		}
		return filepath.Abs(path)
	}
	// clientv3 reports this constant as its version. Unlike the build info, it is in every
	// test binary, and is a release of etcd also where go.mod replaces clientv3 by a fork.
	path, err := Server(version.Version).Path(logf)
	if err != nil {
		return "", fmt.Errorf("%w\nThe build needs the go command and a module proxy, once. Without them, set ETCD_BIN to an etcd binary", err)
	}
	return path, nil
}

// A Release is one version of a module whose root is a main package.
type Release struct {
	Name    string
	Module  string
	Version string // without the leading v
}

// Server returns a release of the etcd server.
func Server(version string) Release {
	return Release{Name: "etcd", Module: "go.etcd.io/etcd/server/v3", Version: version}
}

// String returns the name and the version.
func (r Release) String() string { return r.Name + " " + r.Version }

// Path returns the program's place in the cache, after building it if it is not there.
// Of the processes and goroutines that ask at once, one builds and the others wait.
func (r Release) Path(logf Logf) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("there is no cache folder to build %v into: %w", r, err)
	}
	dir := filepath.Join(cache, "etcdxtest", strings.Join([]string{r.Name, r.Version, runtime.GOOS, runtime.GOARCH}, "-"))
	path := filepath.Join(dir, r.Name)
	if runtime.GOOS == "windows" {
		path += ".exe"
	}
	if exists(path) {
		return path, nil
	}
	logf("building %v into %s. That happens once, and can take a few minutes.", r, dir)
	if err := r.buildOnce(path); err != nil {
		return "", fmt.Errorf("building %v: %w", r, err)
	}
	return path, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (r Release) buildOnce(path string) error {
	dir := filepath.Dir(path)
	work := filepath.Join(dir, "work")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	unlock, err := lockFile(filepath.Join(dir, "lock"))
	if err != nil {
		return err
	}
	defer unlock()
	// This also removes what interrupted builds have left.
	defer func() { _ = os.RemoveAll(work) }()
	if exists(path) {
		return nil
	}

	// The compiler of an interrupted build may still be running, so each has its own folder.
	if err := os.MkdirAll(work, 0o755); err != nil {
		return err
	}
	module, err := os.MkdirTemp(work, "")
	if err != nil {
		return err
	}
	built := filepath.Join(module, filepath.Base(path))
	if err := r.build(module, built); err != nil {
		return err
	}
	return os.Rename(built, path)
}

// build makes a module in dir that requires the release. "go install" would be shorter,
// but refuses etcd's modules, whose go.mod files have replace directives.
func (r Release) build(dir, output string) error {
	goMod := fmt.Sprintf("module etcdxtest\n\ngo 1.26.0\n\nrequire %s v%s\n", r.Module, r.Version)
	if err := os.WriteFile(filepath.Join(dir, "go.mod"), []byte(goMod), 0o644); err != nil {
		return err
	}
	var said bytes.Buffer
	cmd := exec.Command("go", "build", "-ldflags=-s -w", "-o", output, r.Module)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &said, &said
	// The user's proxy and credentials apply. Their workspace, their target and flags such
	// as -mod=vendor or -race are meant for their own module.
	cmd.Env = append(cmd.Environ(),
		"GO111MODULE=on", "GOWORK=off", "GOFLAGS=-mod=mod -buildvcs=false",
		"GOOS="+runtime.GOOS, "GOARCH="+runtime.GOARCH, "GOTMPDIR="+dir)
	compiler, err := child.Start(cmd)
	if err != nil {
		return err
	}
	if err := compiler.Wait(); err != nil {
		return fmt.Errorf("go build: %w\n%s", err, bytes.TrimSpace(said.Bytes()))
	}
	return nil
}
