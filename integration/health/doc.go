// Package health tests which members etcdx takes for good or bad, on quick links and slow
// ones, and what finding out costs the servers.
package health
