package compat

import (
	"context"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// noToken stands in for the field Token, which 3.7 added to Config and Client. It takes
// two types to lie one level deeper than the real field.
type (
	noToken    struct{ tokenField }
	tokenField struct{ Token string }
)

type configWithToken struct {
	*clientv3.Config
	noToken
}

// Token returns the token that cfg has in place of a user and password.
func Token(cfg clientv3.Config) string {
	for _, opt := range slices.Backward(cfg.DialOptions) {
		if opt, ok := opt.(tokenOption); ok {
			return opt.token
		}
	}
	return configWithToken{Config: &cfg}.Token
}

// ClientToken returns the field Token of cli, if it has one.
func ClientToken(cli *clientv3.Client) string {
	return struct {
		*clientv3.Client
		noToken
	}{Client: cli}.Token
}

// SetToken has a client made from cfg send token with each call. Where Config has
// no field for it, a dial option does that.
func SetToken(cfg *clientv3.Config, token string) {
	c := configWithToken{Config: cfg}
	c.Token = token
	if c.tokenField.Token != "" { //nolint:staticcheck // The stand-in got the token only if Config has no such field.
		cfg.DialOptions = append(slices.Clip(cfg.DialOptions), tokenOption{grpc.WithPerRPCCredentials(fixedToken(token)), token})
	}
}

// A tokenOption is the dial option from SetToken, in which Token finds the token again.
type tokenOption struct {
	grpc.DialOption
	token string
}

type fixedToken string

func (t fixedToken) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{rpctypes.TokenFieldNameGRPC: string(t)}, nil
}

func (fixedToken) RequireTransportSecurity() bool { return false }
