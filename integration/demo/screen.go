package main

import (
	"fmt"
	"os"
	"strings"
	"unicode/utf8"
)

// With the margins, the marks and the rule between them, these fill 80 columns.
var columnWidths = [2]int{plain: 30, ours: 40}

const (
	margin = "   "

	bold  = "1"
	faint = "2"
	red   = "31"
	green = "32"
)

// A screen prints the steps, with the two sides in columns.
type screen struct {
	out   *os.File
	color bool
	// inTable is set once the current step has its column heads.
	inTable bool
	// failures counts the outcomes of etcdx that were not good.
	failures int
}

func newScreen(out *os.File) *screen {
	info, err := out.Stat()
	terminal := err == nil && info.Mode()&os.ModeCharDevice != 0
	return &screen{out: out, color: terminal && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

func (s *screen) line(text string) {
	_, _ = fmt.Fprintln(s.out, strings.TrimRight(text, " "))
}

func (s *screen) heading(text string) {
	s.inTable = false
	s.line("\n" + s.styled(bold, text))
}

func (s *screen) note(text string) { s.line(margin + text) }

func (s *screen) row(row [2]outcome) {
	if !row[ours].good {
		s.failures++
	}
	if !s.inTable {
		s.inTable = true
		s.line("")
		s.columns(s.styled(bold, pad("clientv3", columnWidths[plain]+2)), s.styled(bold, "etcdx"))
		s.line(margin + s.styled(faint, strings.Repeat("─", columnWidths[plain]+3)+"┼"+strings.Repeat("─", columnWidths[ours]+3)))
	}
	left, right := wrap(row[plain].text, columnWidths[plain]), wrap(row[ours].text, columnWidths[ours])
	for i := range max(len(left), len(right)) {
		s.columns(s.mark(row[plain], i)+pad(lineAt(left, i), columnWidths[plain]), s.mark(row[ours], i)+lineAt(right, i))
	}
}

func (s *screen) columns(left, right string) {
	s.line(margin + left + s.styled(faint, " │ ") + right)
}

func (s *screen) mark(o outcome, line int) string {
	switch {
	case line > 0:
		return "  "
	case o.good:
		return s.styled(green, "✓ ")
	default:
		return s.styled(red, "✗ ")
	}
}

func (s *screen) styled(style, text string) string {
	if !s.color {
		return text
	}
	return "\x1b[" + style + "m" + text + "\x1b[0m"
}

// wrap breaks text between words, and keeps the indent of each of its lines.
func wrap(text string, width int) (lines []string) {
	for paragraph := range strings.Lines(text) {
		indent := strings.TrimSuffix(paragraph, strings.TrimLeft(paragraph, " "))
		line := ""
		for _, word := range strings.Fields(paragraph) {
			if line != "" && utf8.RuneCountInString(indent+line+word) > width {
				lines, line = append(lines, indent+strings.TrimSpace(line)), ""
			}
			line += word + " "
		}
		lines = append(lines, indent+strings.TrimSpace(line))
	}
	return lines
}

func lineAt(lines []string, i int) string {
	if i < len(lines) {
		return lines[i]
	}
	return ""
}

func pad(text string, width int) string { return fmt.Sprintf("%-*s", width, text) }
