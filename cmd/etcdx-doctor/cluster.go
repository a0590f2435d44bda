package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/cause"
)

const (
	// maxMembers and maxFurther bound the work that a server can ask for. Real
	// clusters are far smaller.
	maxMembers = 64
	maxFurther = 64
	// maxListSize bounds the member list, in bytes.
	maxListSize = 1 << 20
)

// A survey is how the URLs that members advertise compare with those given.
type survey struct {
	further    []string // advertised, and not given
	warnings   []etcdx.Warning
	incomplete bool // there may be URLs that further lacks
}

// surveyCluster lists the members and compares their URLs with cfg's. It does not
// wait beyond s.totalTimeout for the client to close, which a server that has
// stopped reading can delay.
func surveyCluster(s settings, cfg clientv3.Config) survey {
	ctx, cancel := context.WithTimeout(context.Background(), s.totalTimeout())
	defer cancel()
	done := make(chan survey, 1)
	go func() {
		if members, err := listMembers(ctx, cfg, s.commandTimeout); err != nil {
			done <- failedSurvey(err)
		} else {
			done <- compare(cfg.Endpoints, cfg.TLS != nil, members)
		}
	}()
	select {
	case found := <-done:
		return found
	case <-ctx.Done():
		return failedSurvey(ctx.Err())
	}
}

func listMembers(ctx context.Context, cfg clientv3.Config, limit time.Duration) ([]*pb.Member, error) {
	cfg.Context = ctx
	cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 0, 0 // the user's limits are not for the doctor's requests
	cli, err := etcdx.New(cfg)
	if err != nil {
		return nil, err
	}
	defer func() { _ = cli.Close() }()
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	// This asks for the list as one member knows it, which takes no leader. clientv3
	// 3.5's MemberList has no option for that.
	resp, err := clientv3.RetryClusterClient(cli).MemberList(ctx, &pb.MemberListRequest{},
		grpc.WaitForReady(true), grpc.MaxCallRecvMsgSize(maxListSize))
	return resp.GetMembers(), clientv3.ContextError(ctx, err)
}

// failedSurvey gives the error's class and not its text, which is untrusted.
// The endpoints' own stages have the details.
func failedSurvey(err error) survey {
	why := strings.ReplaceAll(etcdx.Classify(err).String(), "_", " ")
	if _, down := errors.AsType[*etcdx.DialError](err); down {
		why = "no connection"
	}
	return survey{incomplete: true, warnings: []etcdx.Warning{{
		Cause: fmt.Sprintf("the members could not be listed (%s), so only the endpoints given were checked", why),
		Hint:  "--cluster needs one endpoint that works and is not a learner",
	}}}
}

// defaultScheme is the scheme of an endpoint that has none. The first one decides.
func defaultScheme(first string, hasTLSConfig bool) string {
	switch {
	case strings.HasPrefix(first, "http://"):
		return "http"
	case strings.HasPrefix(first, "https://"), hasTLSConfig:
		return "https"
	default:
		return "http"
	}
}

func compare(given []string, hasTLSConfig bool, members []*pb.Member) survey {
	scheme := defaultScheme(given[0], hasTLSConfig)
	known := make(map[string]bool)
	for _, endpoint := range given {
		known[canonical(endpoint, scheme)] = true
	}

	var s survey
	warn := func(endpoint, why, hint string) {
		s.warnings = append(s.warnings, etcdx.Warning{Endpoint: shown(endpoint), Cause: cause.Escape(why), Hint: hint})
	}
	advertised := make(map[string]bool)
	s.incomplete = len(members) > maxMembers
	for _, m := range members[:min(len(members), maxMembers)] {
		if len(m.ClientURLs) == 0 {
			warn("", fmt.Sprintf("member %x advertises no client URL", m.ID), "it was added but has never started: start it, or remove it")
		}
		for _, u := range m.ClientURLs {
			u = strings.TrimSpace(u)
			key := canonical(u, scheme)
			advertised[key] = true
			switch {
			case known[key] || u == "":
			case len(s.further) == maxFurther:
				s.incomplete = true
			default:
				known[key] = true
				s.further = append(s.further, u)
				warn(u, fmt.Sprintf("member %.64s advertises this URL, which is not among those given", m.Name),
					"clients that auto-sync will use it; if it is wrong, correct the member's --advertise-client-urls")
			}
		}
	}
	if s.incomplete {
		warn("", "the member list is too long, so only its start was checked", "")
		return s
	}
	for _, endpoint := range given {
		if !advertised[canonical(endpoint, scheme)] {
			warn(endpoint, "no member advertises this endpoint", "that is normal for a proxy or an alias; otherwise it may be out of date")
		}
	}
	return s
}
