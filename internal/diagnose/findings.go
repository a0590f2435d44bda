package diagnose

import (
	"crypto/x509"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// Findings are the facts about one endpoint. They hold no secret. What came from
// a server is not yet escaped.
type Findings struct {
	// Outcomes has an entry for each of StageNames.
	Outcomes [len(StageNames)]Outcome
	// Faulty is set if a stage failed, or the check was cut short.
	Faulty bool

	// Header is the first that named a member, or nil.
	Header    *pb.ResponseHeader
	Version   string
	RoundTrip time.Duration
	Learner   bool
	Alarms    []string
	// AlarmsUnread is why the alarms could not be read, if they could not.
	AlarmsUnread string

	// Plain is set if the endpoint answered without TLS.
	Plain bool
	// ServerCert is what the server presented, even if it was refused.
	ServerCert *x509.Certificate
	// Chain is ServerCert and then its CAs, if it was accepted.
	Chain      []*x509.Certificate
	ClientCert *x509.Certificate
}

// An Outcome is how a stage ended. If it neither passed nor failed, it was not checked.
type Outcome struct {
	Passed, Failed bool
	Cause, Hint    string
}

// StageNames lists the stages, in the order in which they run.
var StageNames = [...]string{"address", "connection", "tls", "etcd", "leader", "login"}

// stageID is a stage's place in StageNames.
type stageID int

const (
	stageAddress stageID = iota
	stageConnection
	stageTLS
	stageEtcd
	stageLeader
	stageLogin
)
