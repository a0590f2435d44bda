// Package logins tests what logins and probes cost a cluster that has auth on, and what a
// login that fails does to the program's work.
package logins
