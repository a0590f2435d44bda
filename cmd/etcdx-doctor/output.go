package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf8"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/cause"
)

const (
	pageWidth = 80
	columnGap = 2
	// versionWidth fits a release candidate's version.
	versionWidth = 14
)

var resultWords = map[etcdx.StageResult]string{etcdx.StagePassed: "ok", etcdx.StageFailed: "FAIL", etcdx.StageNotChecked: "-"}

func writeJSON(w io.Writer, r etcdx.Report) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	enc.SetEscapeHTML(false)
	return enc.Encode(r)
}

// writeText prints a report whose text is escaped already.
func writeText(w io.Writer, r etcdx.Report) error {
	sections := []string{stageTable(r), memberTable(r), databaseTable(r)}
	for i, ep := range r.Endpoints {
		repeated := slices.ContainsFunc(r.Endpoints[:i], func(other etcdx.EndpointReport) bool { return other.Endpoint == ep.Endpoint })
		notes := endpointNotes(ep)
		if !repeated {
			notes += warningNotes(r, ep.Endpoint, "  ")
		}
		if notes != "" {
			sections = append(sections, ep.Endpoint+"\n"+notes)
		}
	}
	sections = append(sections, warningNotes(r, "", ""), summary(r))
	sections = slices.DeleteFunc(sections, func(s string) bool { return s == "" })
	_, err := io.WriteString(w, strings.Join(sections, "\n"))
	return err
}

func stageTable(r etcdx.Report) string {
	rows := [][]string{{"ENDPOINT"}}
	for _, stage := range r.Endpoints[0].Stages {
		rows[0] = append(rows[0], strings.ToUpper(stage.Name))
	}
	for _, ep := range r.Endpoints {
		row := []string{ep.Endpoint}
		for _, stage := range ep.Stages {
			row = append(row, resultWords[stage.Result])
		}
		rows = append(rows, row)
	}
	return table(rows)
}

func memberTable(r etcdx.Report) string {
	rows := [][]string{{"ENDPOINT", "MEMBER", "CLUSTER", "VERSION", "RTT"}}
	for _, ep := range r.Endpoints {
		if ep.MemberID == "" && ep.RoundTrip == 0 {
			continue
		}
		version := fmt.Sprintf("%.*s", versionWidth, cmp.Or(ep.Version, "-"))
		rows = append(rows, []string{ep.Endpoint, cmp.Or(ep.MemberID, "-"), cmp.Or(ep.ClusterID, "-"), version, duration(ep.RoundTrip)})
	}
	if len(rows) == 1 {
		return ""
	}
	return table(rows)
}

// databaseTable also says which member leads, and how long a quorum read took.
func databaseTable(r etcdx.Report) string {
	rows := [][]string{{"ENDPOINT", "LEADS", "DB SIZE", "IN USE", "QUOTA", "QUORUM READ"}}
	var assumed, elsewhere string
	for _, ep := range r.Endpoints {
		if ep.LeaderID == "" && ep.DBSize == 0 && ep.QuorumRead == 0 {
			continue
		}
		quota, read := size(ep.DBQuota), "-"
		if ep.DBQuotaAssumed {
			quota, assumed = quota+"*", "* assumed: the member does not give its quota, so this is etcd's default\n"
		}
		if ep.QuorumRead > 0 {
			read = duration(ep.QuorumRead)
		}
		if ep.LeaderID != "" && !slices.ContainsFunc(r.Endpoints, func(other etcdx.EndpointReport) bool { return other.MemberID == ep.LeaderID }) {
			elsewhere = fmt.Sprintf("The leader is member %s, which is not among these.\n", ep.LeaderID)
		}
		rows = append(rows, []string{ep.Endpoint, leads(ep), size(ep.DBSize), size(ep.DBInUse), quota, read})
	}
	if len(rows) == 1 {
		return ""
	}
	return table(rows) + assumed + elsewhere
}

func leads(ep etcdx.EndpointReport) string {
	switch ep.LeaderID {
	case "":
		return "-"
	case ep.MemberID:
		return "yes"
	default:
		return "no"
	}
}

func size(bytes int64) string {
	switch {
	case bytes <= 0:
		return "-"
	case bytes < 1<<20:
		return fmt.Sprintf("%dKiB", bytes>>10)
	case bytes < 1<<30:
		return fmt.Sprintf("%.1fMiB", float64(bytes)/(1<<20))
	default:
		return fmt.Sprintf("%.1fGiB", float64(bytes)/(1<<30))
	}
}

func duration(d time.Duration) string {
	if d >= time.Second {
		return fmt.Sprintf("%.1fs", d.Seconds())
	}
	return fmt.Sprintf("%.1fms", d.Seconds()*1000)
}

// table lines up rows within the page. If they do not fit, each endpoint gets a
// line of its own, since a shortened one could be taken for another.
func table(rows [][]string) string {
	lines := align(rows)
	if !slices.ContainsFunc(lines, func(line string) bool { return width(line) > pageWidth }) {
		return strings.Join(lines, "\n")
	}
	var endpoints []string
	for _, row := range rows[1:] {
		endpoints, row[0] = append(endpoints, row[0]), ""
	}
	lines = align(rows)
	for i, endpoint := range endpoints {
		lines[i+1] = endpoint + "\n" + lines[i+1]
	}
	return strings.Join(lines, "\n")
}

// align returns a line for each row, and then an empty one.
func align(rows [][]string) []string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, columnGap, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	_ = w.Flush() // a strings.Builder never fails
	return strings.Split(text.String(), "\n")
}

func endpointNotes(ep etcdx.EndpointReport) string {
	var notes string
	for _, stage := range ep.Stages {
		if stage.Cause != "" {
			notes += note("  ", stage.Name+" "+strings.ReplaceAll(string(stage.Result), "_", " "), stage.Cause)
			notes += note("  ", "hint", stage.Hint)
		}
	}
	if !ep.CertExpiry.IsZero() {
		names := cmp.Or(strings.Join(ep.CertNames, ", "), "no names")
		notes += note("  ", "certificate", fmt.Sprintf("for %s, until %s", names, cause.Date(ep.CertExpiry)))
	}
	return notes
}

func warningNotes(r etcdx.Report, endpoint, indent string) string {
	var notes string
	for _, w := range r.Warnings {
		if w.Endpoint == endpoint {
			notes += note(indent, "warning", w.Cause) + note(indent, "hint", w.Hint)
		}
	}
	return notes
}

// note wraps "label: text" to the page, or returns nothing if there is no text.
// Further lines are indented, so that none can pose as a line of the report.
func note(indent, label, text string) string {
	if text == "" {
		return ""
	}
	var b strings.Builder
	line := indent + label + ":"
	for word := range strings.FieldsSeq(text) {
		if width(line)+1+width(word) > pageWidth {
			b.WriteString(line + "\n")
			line = indent + "   "
		}
		line += " " + word
	}
	return b.String() + line + "\n"
}

func summary(r etcdx.Report) string {
	healthy := 0
	for _, ep := range r.Endpoints {
		if ep.Healthy {
			healthy++
		}
	}
	line := fmt.Sprintf("Healthy endpoints: %d of %d.", healthy, len(r.Endpoints))
	if len(r.Warnings) > 0 {
		line += fmt.Sprintf(" Warnings: %d.", len(r.Warnings))
	}
	return line + "\n"
}

func width(s string) int { return utf8.RuneCountInString(s) }
