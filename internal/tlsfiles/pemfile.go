package tlsfiles

import (
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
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

// A File is a path, and the flag, variable or field that gives it.
type File struct{ Path, Origin string }

// Given reports whether f has a path.
func (f File) Given() bool { return f.Path != "" }

// String leaves out a path so long that it may be a key.
func (f File) String() string {
	if len(f.Path) > maxShownPath {
		return "the file in " + f.Origin
	}
	return f.Origin + " " + f.Path
}

// A PEM is what a file held when it was read. It is empty if the file is not given.
type PEM struct {
	File
	// Regular is false for a pipe or a device, which can be read only once.
	Regular bool

	absolute string // the path, which stays right if the program changes its folder
	text     []byte
	blocks   []*pem.Block
}

func readPEM(f File) (PEM, error) {
	if !f.Given() {
		return PEM{File: f}, nil
	}
	if strings.Contains(f.Path, "-----BEGIN") {
		return PEM{}, fmt.Errorf("%s takes the name of a file, not its contents", f.Origin)
	}
	absolute, err := filepath.Abs(f.Path)
	if err != nil {
		return PEM{}, fmt.Errorf("cannot read %s: %w", f, err)
	}
	info, err := os.Stat(absolute)
	return PEM{File: f, absolute: absolute, Regular: err == nil && info.Mode().IsRegular()}.read()
}

// again returns what the file holds now.
func (f PEM) again() (PEM, error) {
	if !f.Regular {
		return f, nil
	}
	return f.read()
}

func (f PEM) read() (PEM, error) {
	text, err := readText(f.absolute)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err // its own text repeats the path, however long
	}
	if err != nil {
		return PEM{}, fmt.Errorf("cannot read %s: %w", f, err)
	}
	f.text = tidyPEM(text)
	f.blocks = decodeAll(f.text)
	return f, nil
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
func (f PEM) first(matches func(*pem.Block) bool) *pem.Block {
	if i := slices.IndexFunc(f.blocks, matches); i >= 0 {
		return f.blocks[i]
	}
	return nil
}

// lacks returns the error for a file that does not hold what it should.
func (f PEM) lacks(what string) error {
	if len(f.blocks) == 0 {
		return fmt.Errorf("%s holds no %s in PEM form (-----BEGIN ...)", f, what)
	}
	return fmt.Errorf("%s holds no %s, but a block of type %.40q", f, what, f.blocks[0].Type)
}

// blockStart also matches a file that ends partway through "-----BEGIN ".
var blockStart = regexp.MustCompile(`(?m)^-----BEGIN |^-{1,5}(B|BE|BEG|BEGI|BEGIN)?\n\z`)

// Damage returns an error if the file has a block that cannot be decoded.
func (f PEM) Damage() error {
	if len(blockStart.FindAllIndex(f.text, -1)) <= len(f.blocks) {
		return nil
	}
	return fmt.Errorf("%s has a PEM block that is cut short or damaged", f)
}
