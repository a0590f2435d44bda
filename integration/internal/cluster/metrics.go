package cluster

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Metric returns the sum of the member's series that have this name and all of
// the given labels, which alternate between names and values:
//
//	m.Metric("grpc_server_handled_total", "grpc_method", "Put", "grpc_code", "OK")
//
// It is zero if no series has the labels, since some appear only on first use.
// It is an error if no series has the name.
func (m *Member) Metric(name string, labels ...string) (float64, error) {
	page, err := m.Metrics()
	if err != nil {
		return 0, err
	}
	return page.Sum(name, labels...)
}

// Metrics are all of a member's series at one moment.
type Metrics struct{ page string }

// Metrics reads all series at once, for a caller that needs many.
func (m *Member) Metrics() (Metrics, error) {
	page, err := m.scrape()
	if err != nil {
		return Metrics{}, fmt.Errorf("reading the metrics of %v: %w", m, err)
	}
	return Metrics{page}, nil
}

// Sum is as [Member.Metric].
func (ms Metrics) Sum(name string, labels ...string) (float64, error) {
	return sumSeries(ms.page, name, labels)
}

// scrapeTimeout allows for a very crowded machine.
const scrapeTimeout = 30 * time.Second

func (m *Member) scrape() (string, error) {
	client := http.Client{
		Transport: &http.Transport{DisableKeepAlives: true, DisableCompression: true},
		Timeout:   scrapeTimeout,
	}
	resp, err := client.Get("http://" + m.MetricsAddr() + "/metrics")
	if err != nil {
		return "", err
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK {
		return "", fmt.Errorf("status %s", resp.Status)
	}
	page, err := io.ReadAll(resp.Body)
	return string(page), err
}

// sumSeries reads as much of Prometheus's text format as etcd writes.
func sumSeries(page, name string, labels []string) (sum float64, err error) {
	if len(labels)%2 != 0 {
		return 0, fmt.Errorf("label %q has no value", labels[len(labels)-1])
	}
	known := false
	for line := range strings.SplitSeq(page, "\n") {
		rest, ok := strings.CutPrefix(line, name)
		if !ok || strings.IndexAny(rest, "{ ") != 0 {
			continue
		}
		known = true
		if !hasLabels(rest, labels) {
			continue
		}
		value, err := strconv.ParseFloat(rest[strings.LastIndex(rest, " ")+1:], 64)
		if err != nil {
			return 0, fmt.Errorf("metric %s: %w", name, err)
		}
		sum += value
	}
	if !known {
		return 0, fmt.Errorf("no metric is named %s", name)
	}
	return sum, nil
}

func hasLabels(series string, labels []string) bool {
	for pair := range slices.Chunk(labels, 2) {
		label := fmt.Sprintf("%s=%q", pair[0], pair[1])
		if !strings.Contains(series, "{"+label) && !strings.Contains(series, ","+label) {
			return false
		}
	}
	return true
}
