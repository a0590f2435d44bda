package main

import (
	"strings"
	"testing"
	"time"

	"github.com/etcdx/etcdx"
)

func checkFits(t *testing.T, text string) {
	t.Helper()
	for line := range strings.SplitSeq(text, "\n") {
		if width(line) > pageWidth {
			t.Errorf("too wide: %s", line)
		}
	}
}

func TestTextFitsThePageAndShortensNoEndpoint(t *testing.T) {
	stages := func(results ...etcdx.StageResult) []etcdx.Stage {
		var out []etcdx.Stage
		for i, name := range strings.Fields("address connection tls etcd leader login") {
			out = append(out, etcdx.Stage{Name: name, Result: etcdx.StageNotChecked})
			if i < len(results) {
				out[i].Result = results[i]
			}
		}
		return out
	}
	const ok, long = etcdx.StagePassed, "https://etcd-1.etcd-headless.storage.svc.cluster.local:2379"
	down := stages(ok, etcdx.StageFailed)
	down[1].Cause = "no answer to the connection attempt"
	down[1].Hint = "check the address, firewalls on the way, and that the member is not hung or still starting"

	var got strings.Builder
	err := writeText(&got, etcdx.Report{
		Endpoints: []etcdx.EndpointReport{
			{
				Endpoint: "https://10.0.0.1:2379", Healthy: true, Stages: stages(ok, ok, ok, ok, ok),
				MemberID: "8e9e05c52164694d", ClusterID: "cdf818194e3a8c32", Version: "3.7.4", RoundTrip: 1234 * time.Microsecond,
				LeaderID: "b2", DBSize: 1536 << 10, DBInUse: 20 << 10, DBQuota: 2 << 30, DBQuotaAssumed: true, QuorumRead: 2500 * time.Microsecond,
				CertNames: []string{"etcd-0", "10.0.0.1"}, CertExpiry: time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC),
			},
			{Endpoint: long, Stages: down},
		},
		Warnings: []etcdx.Warning{{Endpoint: long, Cause: "about one"}, {Cause: "about all", Hint: "mend it"}},
	})
	const want = `ENDPOINT  ADDRESS  CONNECTION  TLS  ETCD  LEADER  LOGIN
https://10.0.0.1:2379
          ok       ok          ok   ok    ok      -
https://etcd-1.etcd-headless.storage.svc.cluster.local:2379
          ok       FAIL        -    -     -       -

ENDPOINT               MEMBER            CLUSTER           VERSION  RTT
https://10.0.0.1:2379  8e9e05c52164694d  cdf818194e3a8c32  3.7.4    1.2ms

ENDPOINT               LEADS  DB SIZE  IN USE  QUOTA    QUORUM READ
https://10.0.0.1:2379  no     1.5MiB   20KiB   2.0GiB*  2.5ms
* assumed: the member does not give its quota, so this is etcd's default
The leader is member b2, which is not among these.

https://10.0.0.1:2379
  certificate: for etcd-0, 10.0.0.1, until 2030-01-02 03:04:05 UTC

https://etcd-1.etcd-headless.storage.svc.cluster.local:2379
  connection failed: no answer to the connection attempt
  hint: check the address, firewalls on the way, and that the member is not hung
      or still starting
  warning: about one

warning: about all
hint: mend it

Healthy endpoints: 1 of 2. Warnings: 2.
`
	if err != nil || got.String() != want {
		t.Errorf("got %v and\n%s\nwant\n%s", err, &got, want)
	}
	checkFits(t, got.String())
}
