// Package unittest holds the examples of docs/unit-tests.md, and runs them. Like a user's
// tests, it has no TestMain.
package unittest
