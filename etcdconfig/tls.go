package etcdconfig

import (
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/tlsfiles"
)

// TLSFiles are the paths of a client's PEM files. CA holds the authorities to trust, in
// place of the system's. Cert and Key go together, and may be the same file.
type TLSFiles struct{ CA, Cert, Key string }

// Apply reads the files now, and has cfg's clients read them again for each new
// connection. So they can be replaced, also through a symbolic link, with no restart.
// Connections that are open stay as they are.
//
// Apply fails, and leaves cfg as it is, if a file is missing or damaged, the key does not
// match, or the client certificate is out of date. If that happens later, as while a file
// is half written, the last good set of all three is used. The client's log says so once.
//
// Servers are verified as with cfg.TLS, whose other settings still apply. A path that is
// empty changes nothing, so with all three empty Apply does not turn TLS on.
//
// Apply sets cfg.TLS and adds to cfg.DialOptions. For plain clientv3, set Endpoints, TLS
// and Logger first, since the files cannot see those being replaced later. etcdx.New
// takes them in any order.
func (f TLSFiles) Apply(cfg *clientv3.Config) error {
	if cfg == nil {
		return forUser(errors.New("the config is nil"))
	}
	ca, cert, key := tlsfiles.Applied(cfg)
	if f.CA != "" {
		ca = tlsfiles.File{Path: f.CA, Origin: "TLSFiles.CA"}
	}
	if f.Cert != "" || f.Key != "" {
		cert, key = tlsfiles.File{Path: f.Cert, Origin: "TLSFiles.Cert"}, tlsfiles.File{Path: f.Key, Origin: "TLSFiles.Key"}
	}
	files, err := whole(tlsfiles.Read(ca, cert, key))
	if err != nil {
		return forUser(err)
	}
	files.Apply(cfg)
	return nil
}

// whole refuses files with a damaged block. A program has no report in which to warn
// that one of its CAs was skipped.
func whole(files *tlsfiles.Set, err error) (*tlsfiles.Set, error) {
	if err != nil {
		return nil, err
	}
	return files, files.Damage()
}
