package cluster

import "testing"

func TestAMemberHasUsedSomeCPUTime(t *testing.T) {
	t.Parallel()
	if used, err := Start(t, Config{}).Members[0].CPUTime(); err != nil || used <= 0 {
		t.Errorf("got %v, %v", used, err)
	}
}
