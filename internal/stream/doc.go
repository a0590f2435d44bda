// Package stream keeps a gRPC stream open for the watch and lease engines. A
// Supervisor opens streams through an Opener, backs off, logs in again, waits for a
// leader, and keeps further streams beside one that is in doubt. An Engine has the
// protocol, and says which stream works.
//
// Every stream starts as a candidate. The engine promotes the first that works to be
// the primary, which retires the others. A retired stream stays open until the engine
// drops or drains it, so nothing that may still be working is cut:
//
//	candidate --Promote--> primary --another is promoted, or Refused--> retired
//
// A stream that fails is replaced after a backoff. A stream is in doubt when member
// health advises a move, or when the engine finds it late. Health's advice opens one
// candidate at once, since another member is known to be healthy. All others are
// hedges, which come at the engine's intervals and from the client's Budget.
package stream
