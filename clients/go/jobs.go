package warmkiln

import (
	"context"
	"crypto/rand"
	"encoding/hex"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "warmkiln/clients/go/warmkilnv1"
)

// SubmitJob stores a request, which runs whether or not this client stays. With an empty
// idempotencyKey it makes one up, so that a retry makes no second job.
func (c *Client) SubmitJob(ctx context.Context, request *pb.GenerateRequest, idempotencyKey string) (*pb.Job, error) {
	if idempotencyKey == "" {
		var random [16]byte
		if _, err := rand.Read(random[:]); err != nil {
			return nil, err
		}
		idempotencyKey = hex.EncodeToString(random[:])
	}
	// The server picks a missing seed. One picked here would make a repeat another request.
	sent := &pb.SubmitJobRequest{Request: request, IdempotencyKey: idempotencyKey}
	return call(ctx, c, Affinity(request), func(ctx context.Context) (*pb.Job, error) {
		return c.stub.SubmitJob(ctx, sent)
	})
}

// GetJob says where a job stands. Its files have no data: DownloadJob gives that.
func (c *Client) GetJob(ctx context.Context, id string) (*pb.Job, error) {
	return call(ctx, c, "", func(ctx context.Context) (*pb.Job, error) {
		return c.stub.GetJob(ctx, &pb.GetJobRequest{Id: id, OmitData: true})
	})
}

// WatchJob gives the job to onEvent as it changes, and returns it once it has ended in any way.
// onEvent may be nil.
func (c *Client) WatchJob(ctx context.Context, id string, onEvent func(*pb.Job)) (*pb.Job, error) {
	return c.watch(ctx, &retryPolicy{retries: c.retries}, id, onEvent)
}

// WaitForJob watches a job, and then returns what Generate would have. onEvent may be nil.
func (c *Client) WaitForJob(ctx context.Context, id string, onEvent func(*pb.Job)) (*Generation, error) {
	policy := &retryPolicy{retries: c.retries}
	job, err := c.watch(ctx, policy, id, onEvent)
	if err != nil {
		return nil, err
	}
	if err := JobError(job); err != nil {
		return nil, err
	}
	return c.download(ctx, policy, id)
}

// DownloadJob gives the result of a job that has ended, of any size.
func (c *Client) DownloadJob(ctx context.Context, id string) (*Generation, error) {
	return c.download(ctx, &retryPolicy{retries: c.retries}, id)
}

// CancelJob cancels a job. One that has ended stays as it is.
func (c *Client) CancelJob(ctx context.Context, id string) (*pb.Job, error) {
	return call(ctx, c, "", func(ctx context.Context) (*pb.Job, error) {
		return c.stub.CancelJob(ctx, &pb.CancelJobRequest{Id: id})
	})
}

// ListJobs gives one page of the caller's jobs, the newest first. For the next, set the request's
// PageToken to the response's NextPageToken, until that is empty.
func (c *Client) ListJobs(ctx context.Context, request *pb.ListJobsRequest) (*pb.ListJobsResponse, error) {
	return call(ctx, c, "", func(ctx context.Context) (*pb.ListJobsResponse, error) {
		return c.stub.ListJobs(ctx, request)
	})
}

// JobError is the *Error that Generate would have returned if the job failed, and otherwise nil.
func JobError(job *pb.Job) error {
	if job.GetState() != pb.JobState_JOB_STATE_FAILED {
		return nil
	}
	sent := job.GetError()
	return fromStatus(status.FromProto(&spb.Status{Code: sent.GetCode(), Message: sent.GetMessage(), Details: sent.GetDetails()}))
}

func (c *Client) watch(ctx context.Context, policy *retryPolicy, id string, onEvent func(*pb.Job)) (*pb.Job, error) {
	return callUnder(ctx, c, policy, "", func(ctx context.Context) (*pb.Job, error) {
		stream, err := c.stub.WatchJob(ctx, &pb.WatchJobRequest{Id: id, OmitData: true})
		if err != nil {
			return nil, err
		}
		var last *pb.Job
		err = each(stream.Recv, func(job *pb.Job) {
			policy.persist()
			last = job
			if onEvent != nil {
				onEvent(job)
			}
		})
		if err != nil {
			return nil, err
		}
		switch last.GetState() {
		case pb.JobState_JOB_STATE_SUCCEEDED, pb.JobState_JOB_STATE_FAILED, pb.JobState_JOB_STATE_CANCELLED:
			return last, nil
		}
		// A replica that stops may close the stream with no error.
		return nil, &Error{Code: codes.Unavailable, Message: "the watch ended before the job did: watch it again"}
	})
}

func (c *Client) download(ctx context.Context, policy *retryPolicy, id string) (*Generation, error) {
	attempts := 0
	return callUnder(ctx, c, policy, "", func(ctx context.Context) (*Generation, error) {
		attempts++
		stream, err := c.stub.DownloadJob(ctx, &pb.DownloadJobRequest{Id: id})
		if err != nil {
			return nil, err
		}
		return assemble(stream.Recv, nil, attempts)
	})
}
