package logins

import (
	"testing"

	"github.com/etcdx/etcdx/integration/internal/kit"
)

func TestMain(m *testing.M) { kit.Main(m, 6) }
