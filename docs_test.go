package etcdx_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func readAll(t *testing.T, patterns ...string) map[string]string {
	t.Helper()
	files := make(map[string]string)
	for _, pattern := range patterns {
		names, _ := filepath.Glob(pattern)
		if len(names) == 0 {
			t.Fatalf("no file matches %s", pattern)
		}
		for _, name := range names {
			text, err := os.ReadFile(name)
			if err != nil {
				t.Fatal(err)
			}
			files[name] = strings.ReplaceAll(string(text), "\r", "")
		}
	}
	return files
}

func TestGoSnippetsInTheDocsAreCopiesOfExamples(t *testing.T) {
	var examples strings.Builder
	// The walk takes in recipe, and integration for examples that need real etcd.
	err := filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if isExample, _ := filepath.Match("*example*_test.go", entry.Name()); isExample {
			examples.WriteString(strings.ReplaceAll(readAll(t, path)[path], "\t", ""))
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	snippet := regexp.MustCompile("(?s)```go\n(.*?)```")
	found := 0
	for name, doc := range readAll(t, "README.md", "docs/*.md") {
		for _, match := range snippet.FindAllStringSubmatch(doc, -1) {
			found++
			if !strings.Contains(examples.String(), strings.ReplaceAll(match[1], "\t", "")) {
				t.Errorf("%s has a snippet that is in no example:\n%s", name, match[1])
			}
		}
	}
	if found == 0 {
		t.Error("no snippet was found")
	}
}
