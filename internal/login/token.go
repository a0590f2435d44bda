package login

import (
	"encoding/base64"
	"encoding/json"
	"strings"
	"time"
)

// voidToken is sent in place of a token that could hang a call. etcd refuses it at
// once, whereas a call with no token would run as the client certificate's user.
const voidToken = "etcdx-void-token"

// A User is who logs in.
type User struct{ Name, Password string }

// A Token is the result of one login as the client's own user. It is never modified.
// Its exported methods take nil for no token.
type Token struct {
	user     User
	value    string    // empty if auth is off
	replaced string    // the value before, which calls in flight may still carry
	cluster  uint64    // that issued it, or zero
	serial   uint32    // numbers the logins, from 1
	refused  bool      // by etcd
	issued   time.Time // when its login returned
	expires  time.Time // or zero, if only the server knows
}

// IsSet reports whether there is anything to send.
func (t *Token) IsSet() bool { return t != nil && t.value != "" }

// Serial returns the number of t's login, or zero.
func (t *Token) Serial() uint32 {
	if t == nil {
		return 0
	}
	return t.serial
}

// IsStale reports whether t is missing or would be refused, which etcd logs.
func (t *Token) IsStale() bool {
	if t == nil || t.refused {
		return true
	}
	return t.isJWT() && time.Now().After(t.expires)
}

// MayHang reports whether t may hold up the calls on a connection that opened at this time.
// A simple token names a raft index, and a member waits until it has reached that, which
// after a restore may be never. A restore brings new connections, so a later token is safe.
func (t *Token) MayHang(opened time.Time) bool {
	return t.IsSet() && !t.isJWT() && !t.issued.After(opened)
}

func (t *Token) isJWT() bool { return !t.expires.IsZero() }

// serves reports whether u can use t and need not log in. The empty token from a time when auth
// was off never serves: auth may be on by now, and then a request with no token runs as the
// client certificate's user.
func (t *Token) serves(u User) bool { return t.IsSet() && !t.IsStale() && t.user == u }

func (t *Token) voided() *Token {
	void := *t
	void.value, void.replaced, void.refused = voidToken, t.value, true
	return &void
}

// expiryOf returns the second before a JWT that has just been issued expires. It returns
// zero for a simple token, and if this machine's clock is too far ahead to tell.
func expiryOf(value string) time.Time {
	var claims struct{ Exp int64 }
	if parts := strings.Split(value, "."); len(parts) == 3 {
		_ = json.NewDecoder(base64.NewDecoder(base64.RawURLEncoding, strings.NewReader(parts[1]))).Decode(&claims)
	}
	if expires := time.Unix(claims.Exp-1, 0); time.Now().Before(expires) {
		return expires
	}
	return time.Time{}
}
