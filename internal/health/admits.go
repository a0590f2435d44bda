package health

// Admits reports whether a response from this cluster is for a client of own. Either
// may be zero, which is unknown: grpc-proxy leaves it out of some responses.
func Admits(own, cluster uint64) bool { return own == 0 || cluster == 0 || cluster == own }
