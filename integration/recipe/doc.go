// Package recipe tests the recipes against real etcd.
package recipe
