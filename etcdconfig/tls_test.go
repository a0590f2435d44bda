package etcdconfig

import (
	"bytes"
	"crypto/tls"
	"encoding/pem"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/tlsfiles/pemtest"
)

// The tests that connect are in integration/config.

// write saves files in the current folder. An empty one is not given.
func write(t *testing.T, ca, cert, key string) TLSFiles {
	t.Helper()
	return TLSFiles{pemtest.Write(t, "ca.pem", ca), pemtest.Write(t, "cert.pem", cert), pemtest.Write(t, "key.pem", key)}
}

func applied(t *testing.T, files TLSFiles) clientv3.Config {
	t.Helper()
	var cfg clientv3.Config
	etcdtest.Check(t, files.Apply(&cfg))
	return cfg
}

// presents reports whether a new connection would show cert.
func presents(cfg clientv3.Config, cert string) bool {
	block, _ := pem.Decode([]byte(cert))
	pair, err := cfg.TLS.GetClientCertificate(nil)
	return err == nil && bytes.Equal(pair.Certificate[0], block.Bytes)
}

func TestPEMIsReadHoweverItWasSaved(t *testing.T) {
	t.Chdir(t.TempDir())
	cert, key := pemtest.NewPair(t, time.Now())
	other, _ := pemtest.NewPair(t, time.Now())
	for name, form := range pemtest.Forms {
		cfg := applied(t, write(t, form.Save(cert)+form.Save(other), form.Save(cert), form.Save(key)))
		if !cfg.TLS.RootCAs.Equal(pemtest.Pool(cert+other)) || !presents(cfg, cert) {
			t.Errorf("%s: not all was read", name)
		}
	}
}

func TestOneFileMayHoldBothCertificateAndKey(t *testing.T) {
	t.Chdir(t.TempDir())
	cert, key := pemtest.NewPair(t, time.Now())
	both := pemtest.Write(t, "both.pem", key+cert)
	if !presents(applied(t, TLSFiles{Cert: both, Key: both}), cert) {
		t.Error("the certificate is not shown")
	}
}

func TestABadFileIsNamedAndChangesNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	now := time.Now()
	cert, key := pemtest.NewPair(t, now)
	_, otherKey := pemtest.NewPair(t, now)
	oldCert, oldKey := pemtest.NewPair(t, now.Add(-2*time.Hour))
	earlyCert, earlyKey := pemtest.NewPair(t, now.Add(time.Hour))

	for _, tt := range []struct{ ca, cert, key, want string }{
		{"hello", "", "", "TLSFiles.CA ca.pem holds no certificate in PEM form"},
		{key, "", "", `TLSFiles.CA ca.pem holds no certificate, but a block of type "PRIVATE KEY"`},
		{cert[:100], "", "", "cut short or damaged"},
		{cert + cert[:100], "", "", "cut short or damaged"},
		{"", cert, key[:100], "TLSFiles.Key key.pem has a PEM block that is cut short"},
		{cert + strings.ReplaceAll(key, "PRIVATE KEY", "CERTIFICATE"), "", "", "certificate 2 is damaged"},
		{strings.Repeat(" ", 8<<20+1), "", "", "too large"},
		{"", strings.ReplaceAll(cert, "CERT", "TRUSTED CERT"), key, "convert it with openssl x509"},
		{"", cert, "", "TLSFiles.Cert needs TLSFiles.Key"},
		{"", "", key, "TLSFiles.Key needs TLSFiles.Cert"},
		{"", key, cert, "they are swapped"},
		{"", cert, cert, "TLSFiles.Key key.pem holds no private key"},
		{"", cert, otherKey, "TLSFiles.Key key.pem does not match the certificate in TLSFiles.Cert cert.pem"},
		{"", cert, strings.ReplaceAll(key, "PRIVATE", "ENCRYPTED PRIVATE"), "key.pem is encrypted"},
		{"", cert, strings.ReplaceAll(cert, "CERTIFICATE", "PRIVATE KEY"), "key.pem cannot be used"},
		{"", oldCert, oldKey, "cert.pem expired on"},
		{"", earlyCert, earlyKey, "cert.pem is not valid until"},
	} {
		var cfg clientv3.Config
		err := write(t, tt.ca, tt.cert, tt.key).Apply(&cfg)
		if err == nil || !strings.Contains(err.Error(), tt.want) || cfg.TLS != nil || cfg.DialOptions != nil {
			t.Errorf("got %v, want %q", err, tt.want)
		}
	}
	if err := (TLSFiles{}).Apply(nil); err == nil {
		t.Error("no config is no error")
	}
}

func TestNoFilesChangeNothing(t *testing.T) {
	if cfg := applied(t, TLSFiles{}); cfg.TLS != nil || cfg.DialOptions != nil {
		t.Errorf("got %+v", cfg)
	}
}

func TestApplyLeavesWhatOtherConfigsShare(t *testing.T) {
	t.Chdir(t.TempDir())
	cert, key := pemtest.NewPair(t, time.Now())
	own := grpc.WithUserAgent("mine")
	shared := clientv3.Config{TLS: &tls.Config{MinVersion: tls.VersionTLS13}, DialOptions: append(make([]grpc.DialOption, 0, 4), own)}
	cfg := shared
	etcdtest.Check(t, write(t, cert, cert, key).Apply(&cfg))
	if shared.TLS.RootCAs != nil || shared.DialOptions[0] != own || shared.DialOptions[:2][1] != nil {
		t.Errorf("the other config is now %+v", shared)
	}
	if cfg.TLS.MinVersion != tls.VersionTLS13 || cfg.DialOptions[1] != own {
		t.Errorf("a setting was lost: %+v", cfg)
	}
}

func TestAFileThatIsCutAnywhereInABlockIsNotAdopted(t *testing.T) {
	t.Chdir(t.TempDir())
	oldCert, oldKey := pemtest.NewPair(t, time.Now())
	cert, key := pemtest.NewPair(t, time.Now())
	cfg := applied(t, write(t, oldCert, oldCert, oldKey))
	for n := 1; n < len(cert)-1; n++ {
		if write(t, oldCert+cert[:n], cert, key); !presents(cfg, oldCert) {
			t.Fatalf("a CA file that ends in %q was adopted", cert[:n])
		}
	}
	if write(t, oldCert+cert, cert, key); !presents(cfg, cert) {
		t.Error("the whole files were not adopted")
	}
}

func TestARelativePathOutlastsAChangeOfFolder(t *testing.T) {
	t.Chdir(t.TempDir())
	oldCert, oldKey := pemtest.NewPair(t, time.Now())
	cert, key := pemtest.NewPair(t, time.Now())
	cfg := applied(t, write(t, "", oldCert, oldKey))
	write(t, "", cert, key)
	t.Chdir(t.TempDir())
	if !presents(cfg, cert) {
		t.Error("the new files were not found")
	}
}

func TestAPipeKeepsItsTextWhileOtherFilesChange(t *testing.T) {
	t.Chdir(t.TempDir())
	oldCert, oldKey := pemtest.NewPair(t, time.Now())
	cert, key := pemtest.NewPair(t, time.Now())
	files := write(t, "", oldCert, oldKey)
	files.CA = pemtest.Pipe(t, cert)
	cfg := applied(t, files)
	if write(t, "", cert, key); !presents(cfg, cert) {
		t.Error("the new pair was not adopted")
	}
}
