package main

import (
	"strings"
	"testing"
	"time"

	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/tlsfiles/pemtest"
)

// readFiles returns the settings, with their warnings, after reading these files. The
// first must hold roots.
func readFiles(t *testing.T, roots, ca, cert, key string) settings {
	t.Helper()
	s, err := parseSettings([]string{"--cacert", ca, "--cert", cert, "--key", key}, nil)
	etcdtest.Check(t, err)
	cfg, err := s.config(nil)
	etcdtest.Check(t, err)
	if !cfg.TLS.RootCAs.Equal(pemtest.Pool(roots)) {
		t.Error("the CAs were not read")
	}
	return s
}

func readTexts(t *testing.T, roots, ca, cert, key string) settings {
	t.Helper()
	t.Chdir(t.TempDir())
	return readFiles(t, roots, pemtest.Write(t, "ca.pem", ca), pemtest.Write(t, "cert.pem", cert), pemtest.Write(t, "key.pem", key))
}

func TestAFormOfPEMThatEtcdCannotReadDrawsAWarning(t *testing.T) {
	cert, key := pemtest.NewPair(t, time.Now())
	other, _ := pemtest.NewPair(t, time.Now())
	for name, form := range pemtest.Forms {
		s := readTexts(t, cert+other, form.Save(cert)+form.Save(other), form.Save(cert), form.Save(key))
		if (len(s.warnings) == 0) != form.EtcdReads {
			t.Errorf("%s: warnings: %v", name, s.warnings)
		}
	}
}

func TestEtcdsLoaderSaysWhetherEtcdctlWouldTakeAFile(t *testing.T) {
	cert, key := pemtest.NewPair(t, time.Now())
	other, _ := pemtest.NewPair(t, time.Now())

	const refused, missed = "etcdctl would refuse", "etcdctl would miss some or all"
	for name, tt := range map[string]struct {
		ca, cert, key string
		want          []string
	}{
		"TRUSTED CERTIFICATE": {strings.ReplaceAll(cert, "CERT", "TRUSTED CERT"), cert, key, nil},
		"X509 CERTIFICATE":    {strings.ReplaceAll(cert, "CERT", "X509 CERT"), cert, key, nil},
		"a key among the CAs": {cert + key, cert, key, []string{refused}},
		"a CA cut short":      {cert + other[:100], cert, key, []string{"cut short"}},
		"a marked CA file":    {"\ufeff" + cert, cert, key, []string{missed}},
		"a marked key":        {cert, cert, "\ufeff" + key, []string{refused}},
		"a marked chain":      {cert, cert + "\ufeff" + other, key, []string{missed}},
	} {
		checkWarnings(t, name, readTexts(t, cert, tt.ca, tt.cert, tt.key), tt.want...)
	}
}

func TestAPipeIsReadOnlyOnce(t *testing.T) {
	cert, key := pemtest.NewPair(t, time.Now())
	s := readFiles(t, cert, pemtest.Pipe(t, cert), pemtest.Pipe(t, cert), pemtest.Pipe(t, key))
	checkWarnings(t, "pipes", s, "etcdctl would refuse them")
}

func TestHalfAPairNamesTheFlagThatIsMissing(t *testing.T) {
	for arg, want := range map[string]string{"--cert=a": "--cert needs --key", "--key=a": "--key needs --cert"} {
		s, err := parseSettings([]string{arg}, nil)
		etcdtest.Check(t, err)
		if _, err := s.config(nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
