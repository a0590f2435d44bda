//go:build unix

package program

import (
	"archive/zip"
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/version"

	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/testbed/port"
)

// tool stands in for etcd, which takes minutes to build. Like etcd's, its go.mod has a replace.
var tool = Release{Name: "tool", Module: "example.com/tool", Version: "1.2.3"}

const (
	toolGoMod = "module example.com/tool\n\nreplace example.com/sibling => ../sibling\n"
	toolMain  = "package main\n\nfunc main() { print(\"works\") }\n"
)

func write(t *testing.T, path, text string) {
	t.Helper()
	etcdtest.Check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	etcdtest.Check(t, os.WriteFile(path, []byte(text), 0o755))
}

// newUser gives the test empty caches, and a module proxy that serves only tool. It returns
// their home folder.
func newUser(t *testing.T) string {
	buildCache, err := exec.Command("go", "env", "GOCACHE").Output()
	etcdtest.Check(t, err)
	home := filepath.Join(t.TempDir(), "a user")

	var zipped bytes.Buffer
	archive := zip.NewWriter(&zipped)
	for name, text := range map[string]string{"go.mod": toolGoMod, "main.go": toolMain} {
		file, err := archive.Create("example.com/tool@v1.2.3/" + name)
		etcdtest.Check(t, err)
		_, err = io.WriteString(file, text)
		etcdtest.Check(t, err)
	}
	etcdtest.Check(t, archive.Close())
	proxy := t.TempDir()
	for kind, text := range map[string]string{"info": `{"Version":"v1.2.3"}`, "mod": toolGoMod, "zip": zipped.String()} {
		write(t, filepath.Join(proxy, "example.com/tool/@v/v1.2.3."+kind), text)
	}

	// With this file, the go command starts no process of its own that outlives the test.
	for _, config := range []string{"config", "Library/Application Support"} {
		write(t, filepath.Join(home, config, "go/telemetry/mode"), "off")
	}
	for name, value := range map[string]string{
		"HOME": home, "XDG_CACHE_HOME": filepath.Join(home, "cache"), "XDG_CONFIG_HOME": filepath.Join(home, "config"),
		"GOCACHE": strings.TrimSpace(string(buildCache)), "GOMODCACHE": filepath.Join(home, "modules"),
		"GOPROXY": "file://" + proxy, "GOSUMDB": "off", "GOPRIVATE": "", "GONOPROXY": "", "GOTOOLCHAIN": "local",
		"ETCD_BIN": "",
	} {
		t.Setenv(name, value)
	}
	// The module cache is read-only.
	t.Cleanup(func() { _ = exec.Command("chmod", "-R", "u+w", home).Run() })
	return home
}

// beforeGo has a shell script run each time that the go command is started, until undo.
func beforeGo(t *testing.T, script string) (undo func()) {
	goCommand, err := exec.LookPath("go")
	etcdtest.Check(t, err)
	dir, path := t.TempDir(), os.Getenv("PATH")
	write(t, filepath.Join(dir, "go"), fmt.Sprintf("#!/bin/sh\n%s\nexec '%s' \"$@\"\n", script, goCommand))
	t.Setenv("PATH", dir+":"+path)
	return func() { t.Setenv("PATH", path) }
}

func expectWorks(t *testing.T, path string) {
	t.Helper()
	if said, err := exec.Command(path).CombinedOutput(); string(said) != "works" {
		t.Fatalf("%s said %q, with %v", path, said, err)
	}
	entries, err := os.ReadDir(filepath.Dir(path))
	if err != nil || len(entries) != 2 {
		t.Errorf("the folder holds %v, want only the program and the lock (error: %v)", entries, err)
	}
}

const askerVariable = "ETCDX_TEST_ASKER"

// TestMain lets this binary stand for another package's test binary, which needs tool.
func TestMain(m *testing.M) {
	if os.Getenv(askerVariable) == "" {
		m.Run()
		return
	}
	path, err := tool.Path(func(string, ...any) { fmt.Println("building") })
	if err != nil {
		path = err.Error()
	}
	fmt.Println(path)
}

// startAsker returns once another process has found that tool is not built.
func startAsker(t *testing.T) (*exec.Cmd, *bufio.Scanner) {
	cmd := exec.CommandContext(etcdtest.Context(t, 5*time.Minute), os.Args[0])
	cmd.Env = append(cmd.Environ(), askerVariable+"=1")
	stdout, err := cmd.StdoutPipe()
	etcdtest.Check(t, err)
	etcdtest.Check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	lines := bufio.NewScanner(stdout)
	if lines.Scan(); lines.Text() != "building" {
		t.Fatalf("the other process said %q", lines.Text())
	}
	return cmd, lines
}

func TestProcessesThatStartTogetherShareOneBuild(t *testing.T) {
	home := newUser(t)
	beforeGo(t, `echo >>"$HOME/builds"; until [ -e "$HOME/all started" ]; do sleep 0.05; done`)
	var answers []*bufio.Scanner
	for range 4 {
		_, lines := startAsker(t)
		answers = append(answers, lines)
	}
	write(t, filepath.Join(home, "all started"), "")
	for _, lines := range answers {
		lines.Scan()
	}
	for _, lines := range answers {
		expectWorks(t, lines.Text())
	}

	_, err := tool.Path(func(format string, _ ...any) { t.Errorf("a later call logged %q", format) })
	etcdtest.Check(t, err)
	if builds, err := os.ReadFile(filepath.Join(home, "builds")); len(builds) != 1 {
		t.Errorf("there were %d builds (error: %v)", len(builds), err)
	}
}

func TestAnInterruptedBuildLeavesNothingBroken(t *testing.T) {
	home := newUser(t)
	pipePath := filepath.Join(home, "pipe")
	etcdtest.Check(t, exec.Command("mkfifo", pipePath).Run())
	// The build writes half of its output, and hangs with the pipe open.
	undo := beforeGo(t, `while [ "$1" != -o ]; do shift; done; echo half >"$2"; exec sleep 60 >"$HOME/pipe"`)
	asker, _ := startAsker(t)
	pipe, err := os.Open(pipePath)
	etcdtest.Check(t, err)
	defer func() { _ = pipe.Close() }()
	etcdtest.Check(t, asker.Process.Kill())

	if runtime.GOOS == "linux" {
		etcdtest.Check(t, pipe.SetReadDeadline(time.Now().Add(30*time.Second)))
		if _, err := io.ReadAll(pipe); err != nil {
			t.Errorf("the build outlives the process that started it: %v", err)
		}
	}
	undo()
	path, err := tool.Path(t.Logf)
	etcdtest.Check(t, err)
	expectWorks(t, path)
}

func TestTheSettingsOfTheUsersOwnModuleDoNotReachTheBuild(t *testing.T) {
	home := newUser(t)
	write(t, filepath.Join(home, "go.work"), "go 1.26.0\n\nuse ./service\n") // which is above the cache, too
	write(t, filepath.Join(home, "service/go.mod"), "module service\n\nreplace example.com/tool => ./fork\n")
	write(t, filepath.Join(home, "service/vendor/modules.txt"), "")
	write(t, filepath.Join(home, "env"), "GOFLAGS=-mod=vendor -modfile=other.mod\n") // as "go env -w" leaves it
	t.Chdir(filepath.Join(home, "service"))
	for name, value := range map[string]string{
		"GOENV": filepath.Join(home, "env"), "GOFLAGS": "-mod=vendor", "GOWORK": filepath.Join(home, "go.work"),
		"GOOS": "plan9", "GOARCH": "386", "GO111MODULE": "off",
	} {
		t.Setenv(name, value)
	}

	var logged string
	path, err := tool.Path(func(format string, args ...any) { logged += fmt.Sprintf(format, args...) })
	etcdtest.Check(t, err)
	expectWorks(t, path)
	if !strings.Contains(logged, "building tool 1.2.3 into "+filepath.Dir(path)) {
		t.Errorf("the build logged %q", logged)
	}
}

func TestWhatKeepsEtcdFromBeingBuiltIsNamedWithTheWayOut(t *testing.T) {
	closed, err := port.Reserve()
	etcdtest.Check(t, err)
	defer closed.Release()
	for name, tc := range map[string]struct {
		env   map[string]string
		cause string
	}{
		"no network":      {map[string]string{"GOPROXY": "http://" + closed.Addr()}, "connection refused"},
		"no go command":   {map[string]string{"PATH": ""}, `"go": executable file not found`},
		"no cache folder": {map[string]string{"HOME": "", "XDG_CACHE_HOME": ""}, "no cache folder"},
		"unwritable":      {map[string]string{"HOME": os.DevNull, "XDG_CACHE_HOME": ""}, "not a directory"},
	} {
		t.Run(name, func(t *testing.T) {
			newUser(t)
			for name, value := range tc.env {
				t.Setenv(name, value)
			}
			_, err := Etcd(t.Logf)
			for _, want := range []string{"etcd " + version.Version, tc.cause, "set ETCD_BIN"} {
				if !strings.Contains(fmt.Sprint(err), want) {
					t.Errorf("%q is not in: %v", want, err)
				}
			}
		})
	}
}

func TestETCDBINNamesTheBinaryByPathOrByName(t *testing.T) {
	dir := t.TempDir()
	want := filepath.Join(dir, "bin", "my-etcd")
	write(t, want, "")
	t.Chdir(dir)
	t.Setenv("PATH", filepath.Dir(want))
	for _, name := range []string{want, "bin/my-etcd", "my-etcd"} {
		t.Setenv("ETCD_BIN", name)
		if got, err := Etcd(t.Fatalf); got != want {
			t.Errorf("%s gave %q, %v", name, got, err)
		}
	}
	for _, name := range []string{dir, want + ".missing"} {
		t.Setenv("ETCD_BIN", name)
		if _, err := Etcd(t.Fatalf); err == nil || !strings.Contains(err.Error(), "ETCD_BIN") || !strings.Contains(err.Error(), name) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}
