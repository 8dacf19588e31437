// Package warmkiln is a client of warmkiln's inference service.
//
// A call's context gives its deadline, for all attempts together, and cancelling it stops the
// server's work. A failed call returns an *Error.
package warmkiln

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/binary"
	"io"
	"regexp"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	pb "warmkiln/clients/go/warmkilnv1"
)

const seeds = 1<<53 - 1<<32 // below this, a batch's seeds survive JSON

var validToken = regexp.MustCompile(`^[!-~]{16,}$`)

// Client is safe to share between goroutines.
type Client struct {
	connection *grpc.ClientConn
	stub       pb.InferenceServiceClient
	token      string
	tls        *tls.Config
	retries    int
	dialling   []grpc.DialOption
}

// Option sets up a Client.
type Option func(*Client)

// WithToken sends a bearer token with each call.
func WithToken(token string) Option { return func(c *Client) { c.token = token } }

// WithTLS encrypts the connection. An empty config trusts the public authorities.
func WithTLS(config *tls.Config) Option { return func(c *Client) { c.tls = config } }

// WithRetries says how often to send a call again if the server is busy or away: 0 to 100, and
// 3 unless set.
func WithRetries(retries int) Option { return func(c *Client) { c.retries = retries } }

// WithDialOptions adds gRPC's own options, such as interceptors for tracing.
func WithDialOptions(options ...grpc.DialOption) Option {
	return func(c *Client) { c.dialling = append(c.dialling, options...) }
}

// WithRequestID gives the calls made with the result an id, which the server logs and returns.
func WithRequestID(ctx context.Context, id string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "x-request-id", id)
}

// New returns a client of HOST:PORT, which connects in the background.
func New(address string, options ...Option) (*Client, error) {
	c := &Client{retries: 3}
	for _, option := range options {
		option(c)
	}
	if c.retries < 0 || c.retries > maxRetries {
		return nil, invalid("retries", "must be from 0 to 100")
	}
	if c.token != "" && (!validToken.MatchString(c.token) || len(c.token) > 4096) {
		return nil, invalid("token", "must be 16 to 4,096 printable ASCII characters, with no space")
	}
	security := grpc.WithInsecure() // its successor needs a later gRPC than Debian's
	if c.tls != nil {
		security = grpc.WithTransportCredentials(credentials.NewTLS(c.tls))
	}
	// The default backs off to two minutes, and would miss a restarted server for that long.
	delays := backoff.DefaultConfig
	delays.BaseDelay, delays.MaxDelay = 200*time.Millisecond, 2*time.Second
	usual := []grpc.DialOption{
		security,
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 30 * time.Second}),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: delays, MinConnectTimeout: 20 * time.Second}),
	}
	connection, err := grpc.Dial(address, append(usual, c.dialling...)...)
	if err != nil {
		return nil, err
	}
	c.connection, c.stub = connection, pb.NewInferenceServiceClient(connection)
	return c, nil
}

// Close ends the connection, and any calls on it.
func (c *Client) Close() error { return c.connection.Close() }

// Progress asks for a request's events.
type Progress struct {
	// OnEvent gets the events of each attempt, but for the files' chunks and the last.
	OnEvent      func(*pb.GenerateStreamResponse)
	PreviewEvery int32
}

// Generation is a response whose images or videos are whole.
type Generation struct {
	*pb.GenerateResponse
	Attempts int // how often this client sent the request
}

// Generate makes images or videos, of any size. With no seed it picks one, so that a retry draws
// the same. progress may be nil.
func (c *Client) Generate(ctx context.Context, request *pb.GenerateRequest, progress *Progress) (*Generation, error) {
	if progress == nil {
		progress = &Progress{}
	}
	if request.Seed == nil {
		var random [8]byte
		if _, err := rand.Read(random[:]); err != nil {
			return nil, err
		}
		request = proto.Clone(request).(*pb.GenerateRequest)
		request.Seed = proto.Uint64(binary.BigEndian.Uint64(random[:]) % seeds)
	}
	sent, attempts := &pb.GenerateStreamRequest{Request: request, PreviewEvery: progress.PreviewEvery}, 0
	return call(ctx, c, Affinity(request), func(ctx context.Context) (*Generation, error) {
		attempts++
		stream, err := c.stub.GenerateStream(ctx, sent)
		if err != nil {
			return nil, err
		}
		return assemble(stream.Recv, progress.OnEvent, attempts)
	})
}

// Upscale enlarges one picture, to any size. onEvent may be nil.
func (c *Client) Upscale(ctx context.Context, request *pb.UpscaleRequest, onEvent func(*pb.GenerateStreamResponse)) (*Generation, error) {
	attempts := 0
	return call(ctx, c, "", func(ctx context.Context) (*Generation, error) {
		attempts++
		stream, err := c.stub.UpscaleStream(ctx, &pb.UpscaleStreamRequest{Request: request})
		if err != nil {
			return nil, err
		}
		return assemble(stream.Recv, onEvent, attempts)
	})
}

// assemble reads a stream whose images or videos come in chunks.
func assemble(receive func() (*pb.GenerateStreamResponse, error), onEvent func(*pb.GenerateStreamResponse), attempts int) (*Generation, error) {
	var done *pb.GenerateResponse
	files := map[int32][]byte{}
	err := each(receive, func(event *pb.GenerateStreamResponse) {
		if chunk := event.GetImageChunk(); chunk != nil {
			files[chunk.Index] = append(files[chunk.Index], chunk.Data...)
		} else if chunk := event.GetVideoChunk(); chunk != nil {
			files[chunk.Index] = append(files[chunk.Index], chunk.Data...)
		} else if event.GetDone() != nil {
			done = event.GetDone()
		} else if onEvent != nil {
			onEvent(event)
		}
	})
	if err != nil {
		return nil, err
	}
	if done == nil {
		return nil, &Error{Code: codes.DataLoss, Message: "the stream ended early: send the request again"}
	}
	for index, image := range done.Images {
		image.Data = files[int32(index)]
	}
	for index, video := range done.Videos {
		video.Data = files[int32(index)]
	}
	return &Generation{done, attempts}, nil
}

// Compile gets engines ready before traffic. onEvent may be nil; a dry run reports through it.
func (c *Client) Compile(ctx context.Context, request *pb.CompileRequest, onEvent func(*pb.CompileResponse)) ([]*pb.EngineUse, error) {
	return call(ctx, c, compileAffinity(request), func(ctx context.Context) ([]*pb.EngineUse, error) {
		stream, err := c.stub.Compile(ctx, request)
		if err != nil {
			return nil, err
		}
		var engines []*pb.EngineUse
		err = each(stream.Recv, func(event *pb.CompileResponse) {
			if engine := event.GetEngine(); engine != nil {
				engines = append(engines, engine)
			}
			if onEvent != nil {
				onEvent(event)
			}
		})
		return engines, err
	})
}

// ListModels gives the models, the LoRAs, and what did not load.
func (c *Client) ListModels(ctx context.Context) (*pb.ListModelsResponse, error) {
	return call(ctx, c, "", func(ctx context.Context) (*pb.ListModelsResponse, error) {
		return c.stub.ListModels(ctx, &pb.ListModelsRequest{})
	})
}

// ListEngines gives the engines that are loaded, on their way, or failed.
func (c *Client) ListEngines(ctx context.Context) ([]*pb.EngineStatus, error) {
	return call(ctx, c, "", func(ctx context.Context) ([]*pb.EngineStatus, error) {
		response, err := c.stub.ListEngines(ctx, &pb.ListEnginesRequest{})
		return response.GetEngines(), err
	})
}

// ServerInfo describes the replica: version, hardware, limits and backends.
func (c *Client) ServerInfo(ctx context.Context) (*pb.GetServerInfoResponse, error) {
	return call(ctx, c, "", func(ctx context.Context) (*pb.GetServerInfoResponse, error) {
		return c.stub.GetServerInfo(ctx, &pb.GetServerInfoRequest{})
	})
}

func call[T any](ctx context.Context, c *Client, affinity string, attempt func(context.Context) (T, error)) (T, error) {
	return callUnder(ctx, c, &retryPolicy{retries: c.retries}, affinity, attempt)
}

func callUnder[T any](ctx context.Context, c *Client, policy *retryPolicy, affinity string, attempt func(context.Context) (T, error)) (T, error) {
	if c.token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+c.token)
	}
	if affinity != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "x-warmkiln-affinity", affinity)
	}
	ctx, cancel := context.WithCancel(ctx) // for a listener that panics
	defer cancel()
	return retrying(ctx, policy, attempt)
}

func each[T any](receive func() (T, error), take func(T)) error {
	for {
		event, err := receive()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		take(event)
	}
}
