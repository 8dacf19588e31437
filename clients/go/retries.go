package warmkiln

import (
	"context"
	"math"
	"math/rand"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	longestWait = 2 * time.Minute
	maxRetries  = 100
)

// retryPolicy is one call's.
type retryPolicy struct{ retries, failures int }

// persist is for a watch that has been answered: the address is right, so wait out a restart.
func (p *retryPolicy) persist() {
	if p.retries > 0 {
		p.retries, p.failures = maxRetries, 0
	}
}

func retrying[T any](ctx context.Context, policy *retryPolicy, attempt func(context.Context) (T, error)) (T, error) {
	chance := rand.New(rand.NewSource(time.Now().UnixNano()))
	for {
		result, err := attempt(ctx)
		if err == nil {
			return result, nil
		}
		failure := typed(err)
		policy.failures++
		// A full queue empties, so the deadline is the limit if there is one.
		_, hasDeadline := ctx.Deadline()
		waitsItsTurn := policy.retries > 0 && hasDeadline && failure.Code == codes.ResourceExhausted
		if (policy.failures > policy.retries && !waitsItsTurn) || !mayPass(failure) {
			return result, failure
		}
		seconds := math.Max(failure.RetryAfter.Seconds(), math.Min(math.Ldexp(0.1, policy.failures), 10))
		// Spread, so that callers who failed together do not come back together.
		wait := time.Duration(seconds * (1 + chance.Float64()/2) * float64(time.Second))
		if deadline, isSet := ctx.Deadline(); isSet && time.Until(deadline) <= wait {
			return result, failure
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return result, typed(status.FromContextError(ctx.Err()).Err())
		}
	}
}

func mayPass(failure *Error) bool {
	isBusy := failure.Code == codes.ResourceExhausted && failure.RetryAfter > 0
	return (isBusy || failure.Code == codes.Unavailable) && failure.RetryAfter <= longestWait
}
