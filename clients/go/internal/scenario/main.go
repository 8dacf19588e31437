// Makes the calls that tests/languages sends on standard input, and prints how each ended.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"os"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/encoding/protojson"

	warmkiln "warmkiln/clients/go"
	pb "warmkiln/clients/go/warmkilnv1"
)

type call struct {
	Generate, Upscale, Compile, Request json.RawMessage
	Token, Job, ID, Key                 string
	Retries, TimeoutMs, CancelAtStep    int
}

type ending = map[string]any

func main() {
	var given struct {
		Address string
		TLS     []string
		Calls   []call
	}
	must(json.NewDecoder(os.Stdin).Decode(&given))
	var config *tls.Config
	if len(given.TLS) > 0 {
		identity, err := tls.X509KeyPair([]byte(given.TLS[1]), []byte(given.TLS[2]))
		must(err)
		config = &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{identity}}
		config.RootCAs.AppendCertsFromPEM([]byte(given.TLS[0]))
	}
	var endings []ending
	for _, each := range given.Calls {
		result, err := each.make(given.Address, config)
		var failure *warmkiln.Error
		if errors.As(err, &failure) {
			name, mismatch := code.Code(failure.Code).String(), append([]string{}, failure.Mismatch...)
			result = ending{"code": name, "reason": failure.Reason, "field": failure.Field, "mismatch": mismatch}
		} else {
			must(err)
		}
		endings = append(endings, result)
	}
	must(json.NewEncoder(os.Stdout).Encode(endings))
}

func (c call) make(address string, config *tls.Config) (ending, error) {
	kiln, err := warmkiln.New(address, warmkiln.WithTLS(config), warmkiln.WithToken(c.Token), warmkiln.WithRetries(c.Retries))
	if err != nil {
		return nil, err
	}
	defer kiln.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Duration(c.TimeoutMs)*time.Millisecond)
	defer cancel()
	ctx = warmkiln.WithRequestID(ctx, "scenario")
	switch {
	case c.Job != "":
		return c.job(ctx, kiln)
	case c.Compile != nil:
		return c.compile(ctx, kiln)
	case c.Upscale != nil:
		return c.upscale(ctx, kiln)
	case c.Generate != nil:
		return c.generate(ctx, kiln, cancel)
	}
	models, err := kiln.ListModels(ctx)
	if err != nil {
		return nil, err
	}
	engines, err := kiln.ListEngines(ctx)
	must(err)
	info, err := kiln.ServerInfo(ctx)
	return ending{"model": models.Models[0].Name, "loaded": len(engines), "replica": info.GetReplica()}, err
}

func (c call) compile(ctx context.Context, kiln *warmkiln.Client) (ending, error) {
	request, keys := &pb.CompileRequest{}, []string{}
	must(protojson.Unmarshal(c.Compile, request))
	engines, err := kiln.Compile(ctx, request, nil)
	for _, use := range engines {
		keys = append(keys, use.Key)
	}
	return ending{"engines": keys}, err
}

func (c call) upscale(ctx context.Context, kiln *warmkiln.Client) (ending, error) {
	request := &pb.UpscaleRequest{}
	must(protojson.Unmarshal(c.Upscale, request))
	result, err := kiln.Upscale(ctx, request, nil)
	if err != nil {
		return nil, err
	}
	return ending{"images": digests(result.Images)}, nil
}

func (c call) generate(ctx context.Context, kiln *warmkiln.Client, cancel func()) (ending, error) {
	request, steps := &pb.GenerateRequest{}, 0
	must(protojson.Unmarshal(c.Generate, request))
	result, err := kiln.Generate(ctx, request, &warmkiln.Progress{OnEvent: func(event *pb.GenerateStreamResponse) {
		if event.GetImageChunk() != nil || event.GetVideoChunk() != nil {
			panic("a listener gets no chunks")
		}
		if event.GetStep() != nil {
			if steps++; steps == c.CancelAtStep {
				cancel()
			}
		}
	}})
	if err != nil {
		return nil, err
	}
	return withFiles(ending{"steps": steps, "attempts": result.Attempts, "requestId": result.RequestId}, result), nil
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}
