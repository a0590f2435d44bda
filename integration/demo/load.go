package main

import (
	"context"
	"fmt"
	"time"

	"github.com/etcdx/etcdx/integration/internal/load"
)

const (
	// loadWindow is how long the load goes on after the leader has failed.
	loadWindow = 3 * time.Second
	// fewWrites may fail, because they were sent before anyone could know. It allows
	// for a crowded machine; the recovery command holds etcdx to 8.
	fewWrites = 16
)

// demoLoad has a deadline that outlasts an election with a split vote.
var demoLoad = load.Config{Interval: 20 * time.Millisecond, Timeout: 6 * time.Second, Writes: true, Prefix: "load/"}

func (d *demo) leaderFrozenUnderLoad(ctx context.Context) error {
	leader, err := d.cluster.Leader()
	if err != nil {
		return err
	}
	both, err := d.connect(d.cluster.Members...)
	if err != nil {
		return err
	}
	defer both.close()

	d.screen.note(fmt.Sprintf("Each client makes %d calls a second, half of them writes, with %.0f s deadlines.",
		time.Second/demoLoad.Interval, demoLoad.Timeout.Seconds()))
	var loads [2]*load.Load
	for s, cli := range both {
		loads[s] = load.Start(ctx, cli, demoLoad)
	}
	time.Sleep(time.Second / 2)
	d.screen.note(fmt.Sprintf("Freeze the leader, %v, and go on for %.0f s...", leader, loadWindow.Seconds()))
	leader.Freeze()
	defer leader.Thaw()
	frozen := time.Now()
	successor, err := d.cluster.Leader()
	if err != nil {
		return err
	}
	d.screen.note(fmt.Sprintf("%v leads %s later.", successor, since(frozen)))
	time.Sleep(time.Until(frozen.Add(loadWindow)))

	d.screen.row(compare(func(s side) outcome {
		calls := loads[s].Stop(demoLoad.Timeout).EndedAfter(frozen)
		reads, writes := calls.Reads(), calls.Writes()
		failedReads, failedWrites := len(reads.Failed()), len(writes.Failed())
		return outcome{
			fmt.Sprintf("%d of %d reads fail.\n%d of %d writes fail.", failedReads, len(reads), failedWrites, len(writes)),
			failedReads == 0 && failedWrites <= fewWrites,
		}
	}))
	return nil
}
