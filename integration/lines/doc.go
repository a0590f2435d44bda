// Package lines holds the main scenarios against real etcd, in a form that
// compiles with clientv3 3.5, 3.6 and 3.7. scripts/test-clients runs them on each
// line, and builds the programs in testdata outside the checkout.
package lines
