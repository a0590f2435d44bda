package main

import (
	"testing"

	"go.etcd.io/etcd/api/v3/version"

	"github.com/etcdx/etcdx/etcdxtest"
)

// scripts/test-clients adds this test to each outside program.
func TestTheClusterRunsTheReleaseOfThisProgramsClient(t *testing.T) {
	c := etcdxtest.NewCluster(t, 1)
	status, err := c.Client().Status(t.Context(), c.Leader().Endpoint())
	if err != nil {
		t.Fatal(err)
	}
	if status.Version != version.Version {
		t.Errorf("the server is %s, and clientv3 %s", status.Version, version.Version)
	}
}
