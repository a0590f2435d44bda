package lines

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/etcdx/etcdx/integration/internal/kit"
)

// These tests follow the README's commands as they are written. They fetch modules
// and build clientv3 afresh, so they run only when scripts/test-clients asks.

const root = "../.."

// A user has a new module, and a repository of the working tree at ../etcdx.
type user struct {
	t    *testing.T
	home string
}

// newUser starts from a program in testdata.
func newUser(t *testing.T, program string) user {
	if os.Getenv("ETCDX_TEST_README") == "" {
		t.Skip("set ETCDX_TEST_README=1 to run it")
	}
	u := user{t, t.TempDir()}
	kit.Check(t, os.CopyFS(filepath.Join(u.home, "program"), os.DirFS(filepath.Join("testdata", program))))
	tree, err := filepath.Abs(root)
	kit.Check(t, err)
	u.mustRun(fmt.Sprintf(`
		go mod init example.com/program
		mkdir ../etcdx && cd ../etcdx
		tar -c -C %q --exclude=.git --exclude=.cache . | tar -x
		git init -q -b main && git add .
		git -c user.name=etcdx -c user.email=etcdx@example.com commit -q -m snapshot`, tree))
	return u
}

// run runs a script in the user's module, with a global git config of its own.
func (u user) run(script string) (string, error) {
	cmd := exec.CommandContext(u.t.Context(), "bash", "-ec", script)
	cmd.Dir = filepath.Join(u.home, "program")
	cmd.Env = append(cmd.Environ(), "GOWORK=off",
		"URL=file://"+filepath.Join(u.home, "etcdx"), "GIT_CONFIG_GLOBAL="+filepath.Join(u.home, "gitconfig"))
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func (u user) mustRun(script string) string {
	u.t.Helper()
	out, err := u.run(script)
	if err != nil {
		u.t.Fatalf("%s\n%v\n%s", script, err, out)
	}
	return out
}

// readmeBlock returns the README's block of shell that holds text.
func readmeBlock(t *testing.T, text string) string {
	readme, err := os.ReadFile(filepath.Join(root, "README.md"))
	kit.Check(t, err)
	unquoted := regexp.MustCompile(`(?m)^> ?`).ReplaceAllString(string(readme), "")
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(unquoted, -1) {
		if strings.Contains(block[1], text) {
			return block[1]
		}
	}
	t.Fatalf("the README has no command with %q", text)
	return ""
}

func TestTheREADMEInstallsTheNewestClientAndGRPC(t *testing.T) {
	for source, text := range map[string]string{"clone": "go mod edit", "git": "insteadOf"} {
		t.Run(source, func(t *testing.T) {
			u := newUser(t, "plain")
			u.mustRun(readmeBlock(t, text))
			for _, needed := range []string{"go.etcd.io/etcd/client/v3", "google.golang.org/grpc"} {
				got, newest := u.mustRun("go list -m "+needed), u.mustRun("go list -m "+needed+"@latest")
				if got != newest {
					t.Errorf("the program has %s, and the newest is %s", got, newest)
				}
			}
			t.Log(u.mustRun("go list -m google.golang.org/grpc; go run ."))
		})
	}
}

func TestTheREADMEFindsAComparisonInADependency(t *testing.T) {
	u := newUser(t, "compares/program")
	kit.Check(t, os.CopyFS(filepath.Join(u.home, "dependency"), os.DirFS("testdata/compares/dependency")))
	u.mustRun(`
		go -C ../dependency mod init example.com/store
		go mod edit -require example.com/store@v0.0.0 -replace example.com/store=../dependency`)
	u.mustRun(readmeBlock(t, "go mod edit"))

	out, err := u.run(readmeBlock(t, "errorlint"))
	files := regexp.MustCompile(`\w+\.go\b`).FindAllString(out, -1)
	slices.Sort(files)
	if want := []string{"cache.go", "lock.go", "main.go", "store.go"}; err == nil || !slices.Equal(slices.Compact(files), want) {
		t.Errorf("want findings in %v and nowhere else; got %v:\n%s", want, err, out)
	}
}
