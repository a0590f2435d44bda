package testbed

import (
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// The login that EnableAuth creates.
const (
	RootUser     = "root"
	RootPassword = "root-password"
)

// EnableAuth creates the root user and turns auth on; call it at most once.
// Admin and Member.Client keep working, and ClientConfig includes the login from
// then on.
func (c *Cluster) EnableAuth() error {
	if err := c.AddUser(RootUser, RootPassword, "", clientv3.PermissionType(clientv3.PermReadWrite)); err != nil {
		return err
	}
	ctx, cancel := c.Patiently()
	defer cancel()
	if _, err := c.admin.AuthEnable(ctx); err != nil {
		return fmt.Errorf("enabling auth: %w", err)
	}
	c.mu.Lock()
	c.auth = true
	c.mu.Unlock()

	// This has every member apply the change, and its client log in while it can.
	_, err := c.Leader()
	return err
}

// AuthEnabled reports whether EnableAuth has been called.
func (c *Cluster) AuthEnabled() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.auth
}

// AddUser creates a user, with a role of the same name that grants perm on the
// keys under prefix. Like any change to auth, it makes every JWT stale.
func (c *Cluster) AddUser(name, password, prefix string, perm clientv3.PermissionType) error {
	ctx, cancel := c.Patiently()
	defer cancel()

	from, end := prefix, clientv3.GetPrefixRangeEnd(prefix)
	if prefix == "" {
		from = "\x00" // etcd has no empty key
	}
	if _, err := c.admin.RoleAdd(ctx, name); err != nil {
		return fmt.Errorf("adding role %s: %w", name, err)
	}
	if _, err := c.admin.RoleGrantPermission(ctx, name, from, end, perm); err != nil {
		return fmt.Errorf("granting %q to role %s: %w", prefix, name, err)
	}
	if _, err := c.admin.UserAdd(ctx, name, password); err != nil {
		return fmt.Errorf("adding user %s: %w", name, err)
	}
	if _, err := c.admin.UserGrantRole(ctx, name, name); err != nil {
		return fmt.Errorf("granting user %s its role: %w", name, err)
	}
	// A member checks a watch or a renewal against what it has applied so far.
	_, err := c.Leader()
	return err
}
