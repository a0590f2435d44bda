package watch

import "testing"

func TestOnlyServersWithTheFixAreTrustedToOrderProgress(t *testing.T) {
	for version, want := range map[string]bool{
		"3.3.27": false, "3.4.24": false, "3.4.25": true, "3.5.7": false, "3.5.8": true,
		"3.6.0": true, "3.7.4": true, "4.0.0": true, "": false, "latest": false,
	} {
		if got := ordersProgress(version); got != want {
			t.Errorf("ordersProgress(%q) = %t", version, got)
		}
	}
}
