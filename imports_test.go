package etcdx_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

const modulePath = "github.com/etcdx/etcdx"

// layers has every package of the module. One may import only those in later rows.
var layers = [][]string{
	{"recipe", "etcdxtest", "cmd/etcdx-doctor"},
	{".", "etcdconfig", "internal/testbed"},
	{"internal/etcdctl"},
	{"internal/tlsfiles", "internal/tlsfiles/pemtest"},
	{"internal/watch", "internal/lease", "internal/transport", "internal/forward", "internal/stream/streamtest"},
	{"internal/sidecall"},
	{"internal/login"},
	{"internal/balancer"},
	{"internal/stream"},
	{"internal/event", "internal/errclass"},
	{"internal/health", "internal/cause", "internal/compat"},
	{"internal/retry", "internal/etcdtest"},
	{"internal/testbed/program", "internal/testbed/proxy"},
	{"internal/testbed/child", "internal/testbed/port", "internal/testbed/certs"},
}

func layerOf(pkg string) int {
	return slices.IndexFunc(layers, func(row []string) bool { return slices.Contains(row, pkg) })
}

func isUnder(path string, roots ...string) bool {
	return slices.ContainsFunc(roots, func(root string) bool { return path == root || strings.HasPrefix(path, root+"/") })
}

// objectionTo says why pkg may not import path, or returns "".
func objectionTo(pkg, path string) string {
	ours, target := isUnder(path, modulePath), "."
	if rest, found := strings.CutPrefix(path, modulePath+"/"); found {
		target = rest
	}
	switch {
	case ours && layerOf(target) <= layerOf(pkg):
		return "imports point down the layers"
	case ours && target == "internal/etcdtest" && pkg != "internal/stream/streamtest":
		return "that package is for tests"
	case ours && isUnder(target, "internal/testbed") && !isUnder(pkg, "etcdxtest", "internal/testbed"):
		return "the testbed is for etcdxtest"
	case isUnder(path, "go.etcd.io/etcd/server", "go.etcd.io/etcd/etcdutl"):
		return "every user would inherit the etcd server"
	case ours && pkg == "recipe" && target != "." && target != "internal/retry":
		return "recipes are built on the public API, and the one race and backoff"
	case ours && isUnder(pkg, "internal/watch", "internal/lease") && isUnder(target, "internal/balancer", "internal/login", "internal/sidecall"):
		return "the engines know nothing of members or passwords"
	case pkg != "cmd/etcdx-doctor" && isUnder(path, "github.com/spf13/pflag", "text/tabwriter"):
		return "that is for the doctor alone"
	case pkg != "internal/balancer" && isUnder(path, "google.golang.org/grpc/balancer"):
		return "gRPC's experimental balancer API stays in one package"
	case pkg == "internal/health" && isUnder(path, "google.golang.org/grpc", "go.etcd.io", "sync", "context"):
		return "the policy knows nothing of gRPC or locks"
	default:
		return ""
	}
}

// sourceFiles parses the root module, less its tests.
func sourceFiles(t *testing.T) map[string]*ast.File {
	t.Helper()
	files := make(map[string]*ast.File)
	err := filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case entry.IsDir() && path != "." && (path == "integration" || entry.Name() == "vendor" || entry.Name()[0] == '.'):
			err = fs.SkipDir
		case strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go"):
			files[path], err = parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return files
}

func packageOf(file string) string { return filepath.ToSlash(filepath.Dir(file)) }

func TestImportsPointOneWay(t *testing.T) {
	seen := make(map[string]bool)
	for name, file := range sourceFiles(t) {
		pkg := packageOf(name)
		if seen[pkg] = true; layerOf(pkg) < 0 {
			t.Errorf("%s is in no layer", pkg)
		}
		if filepath.ToSlash(name) == "recipe/inside.go" {
			pkg = "." // this one file may reach as far as the root does
		}
		for _, spec := range file.Imports {
			path, _ := strconv.Unquote(spec.Path.Value)
			if why := objectionTo(pkg, path); why != "" {
				t.Errorf("%s imports %s, but %s", name, path, why)
			}
		}
	}
	for _, pkg := range slices.Concat(layers...) {
		if !seen[pkg] {
			t.Errorf("there is no package %s", pkg)
		}
	}
}

func TestTheRulesForImportsRefuseWhatTheyShould(t *testing.T) {
	for pkg, paths := range map[string][]string{
		".":                  {modulePath + "/recipe", "google.golang.org/grpc/balancer", modulePath + "/internal/testbed/proxy"},
		"etcdxtest":          {"go.etcd.io/etcd/server/v3/embed"},
		"recipe":             {modulePath + "/internal/errclass", "github.com/spf13/pflag", "text/tabwriter"},
		"internal/watch":     {modulePath + "/internal/transport", modulePath + "/internal/balancer", modulePath + "/internal/forward"},
		"internal/lease":     {modulePath + "/internal/transport", modulePath + "/internal/balancer", modulePath},
		"internal/transport": {modulePath + "/internal/watch", modulePath + "/internal/lease", "google.golang.org/grpc/balancer/base"},
		"internal/login":     {modulePath + "/internal/sidecall", modulePath + "/internal/transport"},
		"internal/health":    {"google.golang.org/grpc/codes", "sync", "sync/atomic", "context", modulePath + "/internal/errclass"},
	} {
		for _, path := range paths {
			if objectionTo(pkg, path) == "" {
				t.Errorf("%s may import %s", pkg, path)
			}
		}
	}
}

func TestEtcdconfigAndTheClientLinkNothingOfEachOther(t *testing.T) {
	reader := []string{modulePath + "/internal/etcdctl", modulePath + "/internal/tlsfiles"}
	for _, path := range linked(t, ".") {
		if isUnder(path, reader...) {
			t.Errorf("the root links %s", path)
		}
	}
	for _, path := range linked(t, "./etcdconfig") {
		if path == modulePath || isUnder(path, modulePath+"/internal/transport", modulePath+"/internal/balancer") {
			t.Errorf("etcdconfig links %s", path)
		}
	}
	for _, pkg := range []string{"./etcdconfig", "./cmd/etcdx-doctor"} {
		if !slices.Contains(linked(t, pkg), reader[0]) {
			t.Errorf("%s does not use the one reader of settings", pkg)
		}
	}
}

func linked(t *testing.T, packages ...string) []string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "go", append([]string{"list", "-deps"}, packages...)...).Output()
	etcdtest.Check(t, err)
	return strings.Fields(string(out))
}

// gRPC links text/tabwriter itself, so the measure is a program on clientv3.
func TestAProgramLinksNothingOfTheDoctorsOrTheTests(t *testing.T) {
	already := linked(t, "go.etcd.io/etcd/client/v3")
	for _, path := range linked(t, ".", "./recipe", "./etcdconfig") {
		unwanted := isUnder(path, "github.com/spf13/pflag", "text/tabwriter", "testing", modulePath+"/internal/etcdtest", modulePath+"/internal/testbed")
		if unwanted && !slices.Contains(already, path) {
			t.Errorf("a program links %s", path)
		}
	}
	if !slices.Contains(linked(t, "./cmd/etcdx-doctor"), "github.com/spf13/pflag") {
		t.Error("the doctor does not link pflag, so this test looks for the wrong thing")
	}
}

func TestTheHealthPolicyNeverReadsTheClock(t *testing.T) {
	clock := []string{"Now", "Since", "Until", "Sleep", "After", "AfterFunc", "Tick", "NewTimer", "NewTicker"}
	for name, file := range sourceFiles(t) {
		if packageOf(name) != "internal/health" {
			continue
		}
		for node := range ast.Preorder(file) {
			if sel, ok := node.(*ast.SelectorExpr); ok {
				if pkg, ok := sel.X.(*ast.Ident); ok && pkg.Name == "time" && slices.Contains(clock, sel.Sel.Name) {
					t.Errorf("%s uses time.%s, but the time is to be passed in", name, sel.Sel.Name)
				}
			}
		}
	}
}
