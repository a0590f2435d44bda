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
	return call2(ctx, w.Finish, w.Auth.Authenticate, name, password)
}

func (w *auth) AuthEnable(ctx context.Context) (*clientv3.AuthEnableResponse, error) {
	return call0(ctx, w.Finish, w.Auth.AuthEnable)
}

func (w *auth) AuthDisable(ctx context.Context) (*clientv3.AuthDisableResponse, error) {
	return call0(ctx, w.Finish, w.Auth.AuthDisable)
}

func (w *auth) AuthStatus(ctx context.Context) (*clientv3.AuthStatusResponse, error) {
	return call0(ctx, w.Finish, w.Auth.AuthStatus)
}

func (w *auth) UserAdd(ctx context.Context, name string, password string) (*clientv3.AuthUserAddResponse, error) {
	return call2(ctx, w.Finish, w.Auth.UserAdd, name, password)
}

func (w *auth) UserAddWithOptions(ctx context.Context, name string, password string, opt *clientv3.UserAddOptions) (*clientv3.AuthUserAddResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.UserAddWithOptions(call, name, password, opt)
	return resp, w.end(call, err)
}

func (w *auth) UserDelete(ctx context.Context, name string) (*clientv3.AuthUserDeleteResponse, error) {
	return call1(ctx, w.Finish, w.Auth.UserDelete, name)
}

func (w *auth) UserChangePassword(ctx context.Context, name string, password string) (*clientv3.AuthUserChangePasswordResponse, error) {
	return call2(ctx, w.Finish, w.Auth.UserChangePassword, name, password)
}

func (w *auth) UserGrantRole(ctx context.Context, user string, role string) (*clientv3.AuthUserGrantRoleResponse, error) {
	return call2(ctx, w.Finish, w.Auth.UserGrantRole, user, role)
}

func (w *auth) UserGet(ctx context.Context, name string) (*clientv3.AuthUserGetResponse, error) {
	return call1(ctx, w.Finish, w.Auth.UserGet, name)
}

func (w *auth) UserList(ctx context.Context) (*clientv3.AuthUserListResponse, error) {
	return call0(ctx, w.Finish, w.Auth.UserList)
}

func (w *auth) UserRevokeRole(ctx context.Context, name string, role string) (*clientv3.AuthUserRevokeRoleResponse, error) {
	return call2(ctx, w.Finish, w.Auth.UserRevokeRole, name, role)
}

func (w *auth) RoleAdd(ctx context.Context, name string) (*clientv3.AuthRoleAddResponse, error) {
	return call1(ctx, w.Finish, w.Auth.RoleAdd, name)
}

func (w *auth) RoleGrantPermission(ctx context.Context, name string, key, rangeEnd string, permType clientv3.PermissionType) (*clientv3.AuthRoleGrantPermissionResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.RoleGrantPermission(call, name, key, rangeEnd, permType)
	return resp, w.end(call, err)
}

func (w *auth) RoleGet(ctx context.Context, role string) (*clientv3.AuthRoleGetResponse, error) {
	return call1(ctx, w.Finish, w.Auth.RoleGet, role)
}

func (w *auth) RoleList(ctx context.Context) (*clientv3.AuthRoleListResponse, error) {
	return call0(ctx, w.Finish, w.Auth.RoleList)
}

func (w *auth) RoleRevokePermission(ctx context.Context, role string, key, rangeEnd string) (*clientv3.AuthRoleRevokePermissionResponse, error) {
	call := begin(ctx)
	resp, err := w.Auth.RoleRevokePermission(call, role, key, rangeEnd)
	return resp, w.end(call, err)
}

func (w *auth) RoleDelete(ctx context.Context, role string) (*clientv3.AuthRoleDeleteResponse, error) {
	return call1(ctx, w.Finish, w.Auth.RoleDelete, role)
}
