package etcdx

import (
	"context"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Diagnose checks all of cfg's endpoints at once, each as a client from [New]
// would connect to it: with cfg's dialer, TLS settings and login, and with the first
// endpoint's scheme deciding on TLS for all.
//
// An endpoint has cfg.DialTimeout to connect, or 5 s if that is unset. It must
// then answer by ctx's deadline, or within 5 s if there is none. ctx takes the
// place of cfg.Context.
//
// Diagnose asks for the member's status, counts the key "health" and logs in.
// If the user may not read the status, it lists the alarms instead. The user
// needs no permissions. Diagnose writes no key, logs nothing, contacts only the
// endpoints given and leaves cfg as it is.
func Diagnose(ctx context.Context, cfg clientv3.Config) Report {
	cfg.Endpoints = cleanEndpoints(cfg.Endpoints)
	if len(cfg.Endpoints) == 0 {
		return Report{Endpoints: []EndpointReport{}, Warnings: []Warning{{Cause: "the config has no endpoints"}}}
	}
	checks := make([]*endpointCheck, len(cfg.Endpoints))
	var wg sync.WaitGroup
	for i, endpoint := range cfg.Endpoints {
		wg.Go(func() { checks[i] = checkEndpoint(ctx, cfg, endpoint) })
	}
	wg.Wait()

	report := Report{Healthy: true}
	for _, check := range checks {
		check.warnOfLag(checks)
		report.Endpoints = append(report.Endpoints, check.report)
		report.Healthy = report.Healthy && check.report.Healthy
		report.warn(check.warnings...)
	}
	report.warn(mixedClusters(report.Endpoints)...)
	return report
}

// A Report is what [Diagnose] found. Its JSON form is the output of
// etcdx-doctor.
//
// Its text is safe to print: it holds no password or token, and what came from
// a server or certificate is escaped. Causes and hints are for people, and
// their wording may change.
type Report struct {
	// Healthy is set if there are endpoints, and all of them are healthy.
	Healthy bool `json:"healthy"`
	// Endpoints is in the order in which the endpoints were given.
	Endpoints []EndpointReport `json:"endpoints"`
	// Warnings need attention, but make no endpoint unhealthy.
	Warnings []Warning `json:"warnings,omitempty"`
}

// An EndpointReport is what was found at one endpoint. The fields after Stages
// are zero where they could not be learned.
type EndpointReport struct {
	// Endpoint is as the caller wrote it, with any password hidden.
	Endpoint string `json:"endpoint"`
	// Healthy is set if the check ran to its end and no stage failed.
	Healthy bool `json:"healthy"`
	// Stages holds address, connection, tls, etcd, leader and login, in that
	// order.
	Stages []Stage `json:"stages"`

	// MemberID and ClusterID are in hexadecimal, as etcd logs them.
	MemberID  string `json:"member_id,omitempty"`
	ClusterID string `json:"cluster_id,omitempty"`
	// LeaderID is the member that this one takes for the leader, which may be itself.
	LeaderID string `json:"leader_id,omitempty"`
	// Version is the member's etcd release.
	Version string `json:"version,omitempty"`
	// RoundTrip is how long one request took on the open connection.
	RoundTrip time.Duration `json:"round_trip_ns,omitempty"`
	// QuorumRead is how long a linearizable read took: the best of three, if it was slow.
	QuorumRead time.Duration `json:"quorum_read_ns,omitempty"`
	// AppliedIndex is the last raft entry that the member has applied.
	AppliedIndex uint64 `json:"applied_index,omitempty"`
	// DBSize is the database's size in bytes, and DBInUse what defragmenting would leave.
	DBSize  int64 `json:"db_size,omitempty"`
	DBInUse int64 `json:"db_in_use,omitempty"`
	// DBQuota is the DBSize at which writes are refused, or 0 if there is none. If the
	// member does not give it, as before etcd 3.6, etcd's default is assumed.
	DBQuota        int64 `json:"db_quota,omitempty"`
	DBQuotaAssumed bool  `json:"db_quota_assumed,omitempty"`
	// Alarms names the cluster's alarms, such as NOSPACE. Any alarm fails the
	// etcd stage.
	Alarms []string `json:"alarms,omitempty"`
	// CertNames are the names and addresses in the server's certificate, and
	// CertExpiry is when it expires.
	CertNames  []string  `json:"cert_names,omitempty"`
	CertExpiry time.Time `json:"cert_expiry,omitzero"`
}

// A Stage is one step on the way to a working client.
type Stage struct {
	Name   string      `json:"name"`
	Result StageResult `json:"result"`
	// Cause says why the stage failed. For one that was not checked, it gives
	// the reason unless that is plain from the config or an earlier failure.
	Cause string `json:"cause,omitempty"`
	// Hint says what to check. It may be empty.
	Hint string `json:"hint,omitempty"`
}

// StageResult is the outcome of a [Stage].
type StageResult string

// The outcomes. A stage is not checked if it does not apply, as TLS on a plain
// connection, or if the check did not get that far.
const (
	StagePassed     StageResult = "passed"
	StageFailed     StageResult = "failed"
	StageNotChecked StageResult = "not_checked"
)

// A Warning is about something that works now, but is likely a mistake or will
// soon stop working.
type Warning struct {
	// Endpoint is empty if the warning is not about one endpoint.
	Endpoint string `json:"endpoint,omitempty"`
	Cause    string `json:"cause"`
	Hint     string `json:"hint,omitempty"`
}
