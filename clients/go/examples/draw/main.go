// go run ./examples/draw [-server HOST:PORT]
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/protobuf/proto"

	warmkiln "warmkiln/clients/go"
	pb "warmkiln/clients/go/warmkilnv1"
)

func main() {
	server := flag.String("server", "127.0.0.1:50051", "HOST:PORT")
	flag.Parse()
	if err := draw(*server); err != nil {
		log.Fatal(err)
	}
}

func draw(server string) error {
	kiln, err := warmkiln.New(server, warmkiln.WithToken(os.Getenv("WARMKILN_SERVER_TOKEN")))
	if err != nil {
		return err
	}
	defer kiln.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()

	request := &pb.GenerateRequest{Prompt: "a red circle", Seed: proto.Uint64(1)}
	result, err := kiln.Generate(ctx, request, &warmkiln.Progress{
		OnEvent: func(event *pb.GenerateStreamResponse) {
			if step := event.GetStep(); step != nil {
				fmt.Println("step", step.Step, "of", step.Total)
			}
		},
	})
	if err != nil {
		return err
	}
	for _, use := range result.Engines {
		fmt.Println(use.Component, use.Backend, use.Outcome)
	}
	return os.WriteFile("circle.png", result.Images[0].Data, 0o644)
}
