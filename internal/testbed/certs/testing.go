package certs

import "testing"

// MustCA is NewCA for tests.
func MustCA(t testing.TB) *CA {
	t.Helper()
	ca, err := NewCA()
	if err != nil {
		t.Fatal(err)
	}
	return ca
}

// MustIssue is Issue for tests.
func (ca *CA) MustIssue(t testing.TB, spec Spec) *Cert {
	t.Helper()
	cert, err := ca.Issue(spec)
	if err != nil {
		t.Fatal(err)
	}
	return cert
}
