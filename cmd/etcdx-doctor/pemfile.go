package main

import (
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// maxFileSize is many times that of a system's whole CA bundle.
	maxFileSize = 8 << 20
	// maxShownPath is less than the length of a key file in base64.
	maxShownPath = 150
)

// A file is a path, and the flag or variable that gave it.
type file struct{ path, origin string }

func (f *file) set(path, origin string) error {
	switch {
	case path == "":
		return fmt.Errorf("%s is empty", origin)
	case strings.Contains(path, "-----BEGIN"):
		return fmt.Errorf("%s takes the name of a file, not its contents", origin)
	}
	*f = file{path, origin}
	return nil
}

func (f file) given() bool { return f.path != "" }

// String leaves out a path so long that it may be a key.
func (f file) String() string {
	if len(f.path) > maxShownPath {
		return "the file in " + f.origin
	}
	return f.origin + " " + f.path
}

// A pemFile is what a file holds.
type pemFile struct {
	file
	text   []byte
	blocks []*pem.Block
	// damaged is set if a block begins that cannot be decoded.
	damaged bool
	// regular is false for a pipe or a device.
	regular bool
}

var blockStart = regexp.MustCompile(`(?m)^-----BEGIN `)

// readPEM returns the zero pemFile for a file that was not given.
func readPEM(f file) (pemFile, error) {
	if !f.given() {
		return pemFile{}, nil
	}
	text, err := readText(f.path)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	if err != nil {
		return pemFile{}, fmt.Errorf("cannot read %s: %w", f, err)
	}
	p := pemFile{file: f, text: tidyPEM(text)}
	p.blocks = decodeAll(p.text)
	p.damaged = len(blockStart.FindAllIndex(p.text, -1)) > len(p.blocks)
	info, err := os.Stat(f.path)
	p.regular = err == nil && info.Mode().IsRegular()
	return p, nil
}

// readText reads UTF-16 too, which is what Windows PowerShell's > writes.
func readText(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = f.Close() }()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), maxFileSize+1))
	if len(text) > maxFileSize {
		return "", errors.New("it is too large for a PEM file")
	}
	return string(text), err
}

// pemMarks undoes what editors and cat do around the blocks: lone carriage
// returns, and between two files a byte-order mark or a missing newline.
var pemMarks = strings.NewReplacer("\ufeff", "", "\r\n", "\n", "\r", "\n", "----------BEGIN", "-----\n-----BEGIN")

func tidyPEM(text string) []byte {
	var tidied []byte
	for line := range strings.Lines(pemMarks.Replace(text)) {
		tidied = append(append(tidied, strings.TrimSpace(line)...), '\n')
	}
	return tidied
}

func decodeAll(text []byte) []*pem.Block {
	var blocks []*pem.Block
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	return blocks
}

// first returns the first block that matches, or nil.
func (f pemFile) first(matches func(*pem.Block) bool) *pem.Block {
	if i := slices.IndexFunc(f.blocks, matches); i >= 0 {
		return f.blocks[i]
	}
	return nil
}

// lacks returns the error for a file that does not hold what it should.
func (f pemFile) lacks(what string) error {
	if len(f.blocks) == 0 {
		return fmt.Errorf("%s holds no %s in PEM form (-----BEGIN ...)", f, what)
	}
	return fmt.Errorf("%s holds no %s, but a block of type %.40q", f, what, f.blocks[0].Type)
}

// damage returns an error if the file has a block that cannot be decoded.
func (f pemFile) damage() error {
	if !f.damaged {
		return nil
	}
	return fmt.Errorf("%s has a PEM block that is cut short or damaged", f)
}
