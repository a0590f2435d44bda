package main

import (
	"bytes"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
	"unicode/utf16"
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
	// mended is set if some block could be read only after tidying.
	mended bool
}

var blockStart = regexp.MustCompile(`(?m)^-----BEGIN `)

// readPEM returns the zero pemFile for a file that was not given.
func readPEM(f file) (pemFile, error) {
	if !f.given() {
		return pemFile{}, nil
	}
	raw, err := readLimited(f.path)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	if err != nil {
		return pemFile{}, fmt.Errorf("cannot read %s: %w", f, err)
	}
	p := pemFile{file: f, text: tidyPEM(raw)}
	p.blocks = decodeAll(p.text)
	p.mended = len(decodeAll(raw)) < len(p.blocks)
	if len(blockStart.FindAllIndex(p.text, -1)) > len(p.blocks) {
		return pemFile{}, fmt.Errorf("%s has a PEM block that is cut short or damaged", f)
	}
	return p, nil
}

func readLimited(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	raw, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if len(raw) > maxFileSize {
		return nil, errors.New("it is too large for a PEM file")
	}
	return raw, err
}

// pemMarks undoes what editors and cat do around the blocks: byte-order marks,
// lone carriage returns, and a missing newline between two files.
var pemMarks = strings.NewReplacer("\ufeff", "", "\r\n", "\n", "\r", "\n", "----------BEGIN", "-----\n-----BEGIN")

func tidyPEM(raw []byte) []byte {
	var text []byte
	for line := range strings.Lines(pemMarks.Replace(decodeText(raw))) {
		text = append(append(text, strings.TrimSpace(line)...), '\n')
	}
	return text
}

// decodeText reads UTF-16 too, which is what Windows PowerShell's > writes.
func decodeText(raw []byte) string {
	var order binary.ByteOrder
	switch {
	case bytes.HasPrefix(raw, []byte{0xff, 0xfe}):
		order = binary.LittleEndian
	case bytes.HasPrefix(raw, []byte{0xfe, 0xff}):
		order = binary.BigEndian
	default:
		return string(raw)
	}
	units := make([]uint16, len(raw)/2)
	for i := range units {
		units[i] = order.Uint16(raw[2*i:])
	}
	return string(utf16.Decode(units))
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
