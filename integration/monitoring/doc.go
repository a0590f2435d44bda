// Package monitoring tests what a client tells its program, against real
// members. It also holds the examples of docs/monitoring.md and docs/production.md.
package monitoring
