package warmkiln

import (
	"context"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Error is how a call fails. Its message names the cause and the fix.
type Error struct {
	Code       codes.Code
	Message    string
	Reason     string        // finer than Code, such as "ENGINE_MISS"; empty if no warmkiln server sent it
	Field      string        // the request's field at fault, as the proto names it
	Mismatch   []string      // for ENGINE_MISS: the key fields that differ from the nearest engine's
	RetryAfter time.Duration // above zero if waiting can help
}

func (e *Error) Error() string { return "warmkiln: " + e.Code.String() + ": " + e.Message }

// GRPCStatus lets status.Code read it.
func (e *Error) GRPCStatus() *status.Status { return status.New(e.Code, e.Message) }

// Is lets errors.Is find the context's two errors.
func (e *Error) Is(target error) bool {
	return e.Code == codes.Canceled && target == context.Canceled ||
		e.Code == codes.DeadlineExceeded && target == context.DeadlineExceeded
}

func typed(err error) *Error {
	failure := fromStatus(status.Convert(err))
	// Ours have a reason. This is how a proxy's reset arrives, when a server dies.
	if failure.Code == codes.Internal && strings.Contains(failure.Message, "RST_STREAM") && failure.Reason == "" {
		failure.Code = codes.Unavailable
	}
	return failure
}

func fromStatus(sent *status.Status) *Error {
	failure := &Error{Code: sent.Code(), Message: sent.Message()}
	for _, detail := range sent.Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			failure.Reason, failure.Field = detail.Reason, detail.Metadata["field"]
			if names := detail.Metadata["mismatch"]; names != "" {
				failure.Mismatch = strings.Split(names, ",")
			}
		case *errdetails.RetryInfo:
			failure.RetryAfter = detail.RetryDelay.AsDuration()
		}
	}
	return failure
}

func invalid(field, rule string) *Error {
	return &Error{Code: codes.InvalidArgument, Message: field + " " + rule, Field: field}
}
