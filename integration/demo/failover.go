package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	watchedKey = "counter"
	leaseTTL   = 10
)

// written is what the watches must deliver. The first value is written before
// the leader dies.
var written = []string{"1", "2", "3"}

// streams are one side's watch and keep-alive.
type streams struct {
	events   clientv3.WatchChan
	renewals <-chan *clientv3.LeaseKeepAliveResponse
}

func (d *demo) leaderKilled(ctx context.Context) error {
	leader, err := d.cluster.Leader()
	if err != nil {
		return err
	}
	// The clients learn of the others only once the leader serves their streams.
	both, err := d.connect(leader)
	if err != nil {
		return err
	}
	defer both.close()
	var open [2]streams
	for s, cli := range both {
		if open[s], err = openStreams(ctx, cli); err != nil {
			return err
		}
		cli.SetEndpoints(endpoints(d.cluster.Members)...)
	}
	d.screen.note(fmt.Sprintf("Each client has a watch and a %d s lease, both served by the leader, %v.", leaseTTL, leader))

	if err := d.write(ctx, written[:1]); err != nil {
		return err
	}
	d.screen.note(fmt.Sprintf("Write %s, and kill %v...", written[0], leader))
	leader.Kill()
	killed := time.Now()
	successor, err := d.cluster.Leader()
	if err != nil {
		return err
	}
	d.screen.note(fmt.Sprintf("%v leads %s later. Write %s.", successor, since(killed), strings.Join(written[1:], " and ")))
	if err := d.write(ctx, written[1:]); err != nil {
		return err
	}

	d.screen.row(compare(func(s side) outcome { return followWatch(open[s].events) }))
	d.screen.row(compare(func(s side) outcome {
		for resp := range open[s].renewals {
			if resp.MemberId != leader.ID {
				return outcome{fmt.Sprintf("The lease is renewed by %v.", d.cluster.Member(resp.MemberId)), true}
			}
		}
		return outcome{text: "The lease is lost."}
	}))
	return nil
}

func openStreams(ctx context.Context, cli *clientv3.Client) (streams, error) {
	lease, err := cli.Grant(ctx, leaseTTL)
	if err != nil {
		return streams{}, err
	}
	renewals, err := cli.KeepAlive(ctx, lease.ID)
	if err != nil {
		return streams{}, err
	}
	if _, ok := <-renewals; !ok {
		return streams{}, fmt.Errorf("lease %x was never renewed", lease.ID)
	}
	return streams{cli.Watch(ctx, watchedKey), renewals}, nil
}

func (d *demo) write(ctx context.Context, values []string) error {
	for _, value := range values {
		if _, err := d.cluster.Admin().Put(ctx, watchedKey, value); err != nil {
			return err
		}
	}
	return nil
}

func followWatch(events clientv3.WatchChan) outcome {
	var seen []string
	ending := "no error is given"
	for resp := range events {
		if err := resp.Err(); err != nil {
			ending = err.Error()
		}
		for _, ev := range resp.Events {
			seen = append(seen, string(ev.Kv.Value))
		}
		if len(seen) >= len(written) {
			return outcome{fmt.Sprintf("The watch sees %s.", strings.Join(seen, ", ")), slices.Equal(seen, written)}
		}
	}
	if len(seen) == 0 {
		seen = []string{"nothing"}
	}
	return outcome{text: fmt.Sprintf("The watch sees %s, then ends:\n%s", strings.Join(seen, ", "), ending)}
}
