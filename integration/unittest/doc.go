// Package unittest holds the examples of docs/unit-tests.md, and runs them.
package unittest
