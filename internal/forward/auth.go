package forward

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Auth returns next with its errors passed through finish.
func Auth(next clientv3.Auth, finish Finish) clientv3.Auth {
	return &auth{next, finish}
}

type auth struct {
	clientv3.Auth
	Finish
}

func (w *auth) Authenticate(ctx context.Context, name string, password string) (*clientv3.AuthenticateResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.Authenticate(call, name, password)
	return resp, w.end(call, err)
}

func (w *auth) AuthEnable(ctx context.Context) (*clientv3.AuthEnableResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.AuthEnable(call)
	return resp, w.end(call, err)
}

func (w *auth) AuthDisable(ctx context.Context) (*clientv3.AuthDisableResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.AuthDisable(call)
	return resp, w.end(call, err)
}

func (w *auth) AuthStatus(ctx context.Context) (*clientv3.AuthStatusResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.AuthStatus(call)
	return resp, w.end(call, err)
}

func (w *auth) UserAdd(ctx context.Context, name string, password string) (*clientv3.AuthUserAddResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.UserAdd(call, name, password)
	return resp, w.end(call, err)
}

func (w *auth) UserAddWithOptions(ctx context.Context, name string, password string, opt *clientv3.UserAddOptions) (*clientv3.AuthUserAddResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.UserAddWithOptions(call, name, password, opt)
	return resp, w.end(call, err)
}

func (w *auth) UserDelete(ctx context.Context, name string) (*clientv3.AuthUserDeleteResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.UserDelete(call, name)
	return resp, w.end(call, err)
}

func (w *auth) UserChangePassword(ctx context.Context, name string, password string) (*clientv3.AuthUserChangePasswordResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.UserChangePassword(call, name, password)
	return resp, w.end(call, err)
}

func (w *auth) UserGrantRole(ctx context.Context, user string, role string) (*clientv3.AuthUserGrantRoleResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.UserGrantRole(call, user, role)
	return resp, w.end(call, err)
}

func (w *auth) UserGet(ctx context.Context, name string) (*clientv3.AuthUserGetResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.UserGet(call, name)
	return resp, w.end(call, err)
}

func (w *auth) UserList(ctx context.Context) (*clientv3.AuthUserListResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.UserList(call)
	return resp, w.end(call, err)
}

func (w *auth) UserRevokeRole(ctx context.Context, name string, role string) (*clientv3.AuthUserRevokeRoleResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.UserRevokeRole(call, name, role)
	return resp, w.end(call, err)
}

func (w *auth) RoleAdd(ctx context.Context, name string) (*clientv3.AuthRoleAddResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.RoleAdd(call, name)
	return resp, w.end(call, err)
}

func (w *auth) RoleGrantPermission(ctx context.Context, name string, key, rangeEnd string, permType clientv3.PermissionType) (*clientv3.AuthRoleGrantPermissionResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.RoleGrantPermission(call, name, key, rangeEnd, permType)
	return resp, w.end(call, err)
}

func (w *auth) RoleGet(ctx context.Context, role string) (*clientv3.AuthRoleGetResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.RoleGet(call, role)
	return resp, w.end(call, err)
}

func (w *auth) RoleList(ctx context.Context) (*clientv3.AuthRoleListResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.RoleList(call)
	return resp, w.end(call, err)
}

func (w *auth) RoleRevokePermission(ctx context.Context, role string, key, rangeEnd string) (*clientv3.AuthRoleRevokePermissionResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.RoleRevokePermission(call, role, key, rangeEnd)
	return resp, w.end(call, err)
}

func (w *auth) RoleDelete(ctx context.Context, role string) (*clientv3.AuthRoleDeleteResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.RoleDelete(call, role)
	return resp, w.end(call, err)
}
