package etcdconfig

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/srv"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdctl"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/tlsfiles/pemtest"
)

// environment reads a list of NAME=value that is split by |, and puts ETCDCTL_ before each name.
func environment(list string) etcdctl.Env {
	return etcdctl.ParseEnv(strings.Split("ETCDCTL_"+strings.ReplaceAll(list, "|", "|ETCDCTL_"), "|"))
}

func stubSRV(service, domain, name string) (*srv.SRVClients, error) {
	switch service + " " + domain + " " + name {
	case "etcd-client both.test ":
		return &srv.SRVClients{Endpoints: []string{"https://a:1", "http://b:1"}}, nil
	case "etcd-client both.test plain":
		return &srv.SRVClients{Endpoints: []string{"http://b:1"}}, nil
	default:
		return nil, errors.New("no such host")
	}
}

// describe writes out all that FromEnv sets.
func describe(cfg clientv3.Config) string {
	secured := "plain"
	if c := cfg.TLS; c != nil {
		secured = fmt.Sprintf("TLS{name=%s skip=%v ca=%v cert=%v}", c.ServerName, c.InsecureSkipVerify, c.RootCAs != nil, c.GetClientCertificate != nil)
	}
	return fmt.Sprintf("%s %s login=%q,%q,%q times=%v,%v,%v sizes=%d,%d", cfg.Endpoints, secured, cfg.Username, cfg.Password, compat.Token(cfg),
		cfg.DialTimeout, cfg.DialKeepAliveTime, cfg.DialKeepAliveTimeout, cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize)
}

// inFolderWithFiles moves the test to a folder that has ca.pem, cert.pem and key.pem.
func inFolderWithFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	cert, key := pemtest.NewPair(t, time.Now())
	for path, text := range map[string]string{"ca.pem": cert, "cert.pem": cert, "key.pem": key} {
		pemtest.Write(t, path, text)
	}
}

func TestVariablesMeanWhatTheyDoInEtcdctl(t *testing.T) {
	inFolderWithFiles(t)
	const defaults = `[127.0.0.1:2379] plain login="","","" times=2s,2s,6s sizes=0,0`
	for list, want := range map[string]string{
		"API=3|COMMAND_TIMEOUT=x|UNKNOWN=1":                   defaults,
		"ENDPOINTS=|CACERT=|DIAL_TIMEOUT=|PASSWORD=no user":   defaults,
		"INSECURE_DISCOVERY=false|INSECURE_SKIP_TLS_VERIFY=0": defaults,
		"ENDPOINTS=a:1,https://b:2,unix:///c,pod,[::1]:3":     "[a:1 https://b:2 unix:///c pod [::1]:3] plain",
		"USER=a:b:c":              `login="a","b:c",""`,
		"USER=a:b|PASSWORD=c":     `login="a:b","c",""`,
		"USER=a|AUTH_JWT_TOKEN=t": `login="","","t"`,
		"DIAL_TIMEOUT=0|KEEPALIVE_TIME=1m|KEEPALIVE_TIMEOUT=1s":                                   "times=0s,1m0s,1s",
		"MAX_REQUEST_BYTES=0x10|MAX_RECV_BYTES=32":                                                "sizes=16,32",
		"INSECURE_TRANSPORT=false":                                                                "TLS{name= skip=false ca=false cert=false}",
		"INSECURE_SKIP_TLS_VERIFY=true":                                                           "TLS{name= skip=true ca=false cert=false}",
		"CACERT=ca.pem":                                                                           "TLS{name= skip=false ca=true cert=false}",
		"CERT=cert.pem|KEY=key.pem|INSECURE_SKIP_TLS_VERIFY=1":                                    "TLS{name= skip=true ca=false cert=true}",
		"DISCOVERY_SRV=both.test|ENDPOINTS=c:1":                                                   "[https://a:1 http://b:1] plain",
		"DISCOVERY_SRV=both.test|DISCOVERY_SRV_NAME=plain":                                        "[http://b:1] plain",
		"DISCOVERY_SRV=both.test|INSECURE_DISCOVERY=false":                                        "[https://a:1] TLS{name=both.test skip=false",
		"DISCOVERY_SRV=both.test|INSECURE_DISCOVERY=false|DISCOVERY_SRV_NAME=plain|ENDPOINTS=c:1": "[c:1] TLS{name=both.test",
	} {
		if cfg, err := fromEnv(environment(list), stubSRV); err != nil || !strings.Contains(describe(cfg), want) {
			t.Errorf("%s:\n got %s, %v\nwant %s", list, describe(cfg), err, want)
		}
	}
}

func TestValuesAsPeopleSaveThemGiveTheSameConfig(t *testing.T) {
	inFolderWithFiles(t)
	for _, list := range []string{
		"ENDPOINTS=https://a:1,b:2|CACERT=ca.pem|CERT=cert.pem|KEY=key.pem|USER=app|PASSWORD=p|DIAL_TIMEOUT=3s|KEEPALIVE_TIME=1m|MAX_RECV_BYTES=9",
		"DISCOVERY_SRV=both.test|DISCOVERY_SRV_NAME=plain|INSECURE_TRANSPORT=false|AUTH_JWT_TOKEN=t|CACERT=",
	} {
		clean := environment(list)
		want, err := fromEnv(clean, stubSRV)
		etcdtest.Check(t, err)
		for _, form := range []string{"%s\r", "%s\n", " %s\t", `"%s"`, "'%s'", "\"%s\"\r", "\ufeff%s\r\n", "%s\u00a0"} {
			env := maps.Clone(clean)
			for name, value := range clean {
				if name != "ETCDCTL_PASSWORD" {
					env[name] = fmt.Sprintf(form, value)
				}
			}
			if got, err := fromEnv(env, stubSRV); err != nil || describe(got) != describe(want) {
				t.Errorf("%q:\n got %s, %v\nwant %s", form, describe(got), err, describe(want))
			}
		}
	}
}

func TestAPasswordKeepsItsBlanksAndQuotes(t *testing.T) {
	for list, want := range map[string]string{
		"USER=a|PASSWORD= p ": " p ",
		`USER=a|PASSWORD="p"`: `"p"`,
		"USER= a:p ":          "p ",
		`USER=a:'p'`:          `'p'`,
		`USER="a:p "`:         "p ",
	} {
		if cfg, err := fromEnv(environment(list), nil); err != nil || cfg.Username != "a" || cfg.Password != want {
			t.Errorf("%s: got %s, %v", list, describe(cfg), err)
		}
	}
}

func TestAnErrorNamesTheVariableAndNoPassword(t *testing.T) {
	inFolderWithFiles(t)
	for list, want := range map[string]string{
		"DIAL_TIMEOUT=5":                                    "ETCDCTL_DIAL_TIMEOUT must be a time with its unit",
		"KEEPALIVE_TIME=hunter":                             "ETCDCTL_KEEPALIVE_TIME must be a time",
		"MAX_RECV_BYTES=2MB":                                "ETCDCTL_MAX_RECV_BYTES must be a number of bytes",
		"INSECURE_TRANSPORT=no":                             "ETCDCTL_INSECURE_TRANSPORT must be true or false",
		"USER=hunter":                                       "ETCDCTL_USER has no password: write it as name:password, or set ETCDCTL_PASSWORD",
		"USER=:hunter":                                      "ETCDCTL_USER has no name",
		"USER=a:hunter\r":                                   "the password in ETCDCTL_USER holds a line break",
		"USER=a|PASSWORD=hunter\n":                          "the password in ETCDCTL_PASSWORD holds a line break",
		"USER=a|PASSWORD=\ufeffhunter":                      "byte-order mark",
		"ENDPOINTS=,":                                       "ETCDCTL_ENDPOINTS names no endpoint",
		"ENDPOINTS=root:hunter@a:1":                         "ETCDCTL_ENDPOINTS has an @",
		"ENDPOINTS=a:1;b:2":                                 "entry 1 of ETCDCTL_ENDPOINTS",
		"ENDPOINTS=http://a:1;http://b:2":                   "entry 1 of ETCDCTL_ENDPOINTS",
		`ENDPOINTS=["a:1","b:2"]`:                           "entry 1 of ETCDCTL_ENDPOINTS",
		"ENDPOINTS=a:1,htps://root:hunter@b:2":              "entry 2 of ETCDCTL_ENDPOINTS",
		"ENDPOINTS=a:1 # checked":                           "entry 2 of ETCDCTL_ENDPOINTS",
		"ENDPOINTS=a:1\rETCDCTL_USER=a:hunter":              "entry 2 of ETCDCTL_ENDPOINTS",
		"DISCOVERY_SRV=root:hunter":                         "ETCDCTL_DISCOVERY_SRV takes a domain",
		"DISCOVERY_SRV=none.test":                           "SRV records for ETCDCTL_DISCOVERY_SRV: no such host",
		"CACERT=absent.pem":                                 "cannot read ETCDCTL_CACERT absent.pem",
		"CACERT=key.pem":                                    "ETCDCTL_CACERT key.pem holds no certificate",
		"CERT=cert.pem":                                     "ETCDCTL_CERT needs ETCDCTL_KEY as well",
		"KEY=key.pem":                                       "ETCDCTL_KEY needs ETCDCTL_CERT as well",
		"CERT=cert.pem|KEY=-----BEGIN\nhunter":              "ETCDCTL_KEY takes the name of a file",
		"CERT=cert.pem|KEY=" + strings.Repeat("hunter", 40): "cannot read the file in ETCDCTL_KEY",
	} {
		cfg, err := fromEnv(environment(list), stubSRV)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter") || cfg.Endpoints != nil {
			t.Errorf("%q: got %v, want %q", list, err, want)
		}
	}
}

func TestALookUpThatHangsEndsAfterTheDialTimeoutAndFiveSeconds(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		_, err := fromEnv(environment("DISCOVERY_SRV=a.test"), func(_, _, _ string) (*srv.SRVClients, error) {
			<-t.Context().Done()
			return nil, t.Context().Err()
		})
		if err == nil || !strings.Contains(err.Error(), "ETCDCTL_DISCOVERY_SRV: no answer in 7s") {
			t.Error(err)
		}
	})
}

func TestFromEnvReadsTheVariablesOfTheProcess(t *testing.T) {
	for flag := range new(etcdctl.Settings).Setters() {
		t.Setenv(etcdctl.Variable(flag), "")
	}
	t.Setenv("ETCDCTL_ENDPOINTS", "a:1")
	if cfg, err := FromEnv(); err != nil || !slices.Equal(cfg.Endpoints, []string{"a:1"}) {
		t.Errorf("got %s, %v", describe(cfg), err)
	}
	t.Setenv("ETCDCTL_CACERT", "absent\x1b.pem")
	if _, err := FromEnv(); !errors.Is(err, fs.ErrNotExist) || !strings.HasPrefix(err.Error(), `etcdconfig: cannot read ETCDCTL_CACERT absent\x1b.pem`) {
		t.Error(err)
	}
}
