package main

import (
	"context"
	"crypto/sha256"
	"fmt"

	"google.golang.org/protobuf/encoding/protojson"

	warmkiln "warmkiln/clients/go"
	pb "warmkiln/clients/go/warmkilnv1"
)

func (c call) job(ctx context.Context, kiln *warmkiln.Client) (ending, error) {
	var last *pb.Job
	hear := func(job *pb.Job) { last = job }
	switch c.Job {
	case "submit":
		request := &pb.GenerateRequest{}
		must(protojson.Unmarshal(c.Request, request))
		job, err := kiln.SubmitJob(ctx, request, c.Key)
		return ending{"id": job.GetId()}, err
	case "get":
		return standing(kiln.GetJob(ctx, c.ID))
	case "cancel":
		return standing(kiln.CancelJob(ctx, c.ID))
	case "watch":
		result, err := standing(kiln.WatchJob(ctx, c.ID, hear))
		result["heard"] = last.GetState().String()
		return result, err
	case "wait":
		return made(kiln.WaitForJob(ctx, c.ID, nil))
	case "download":
		return made(kiln.DownloadJob(ctx, c.ID))
	}
	request, ids := &pb.ListJobsRequest{}, []string{}
	must(protojson.Unmarshal(c.Request, request))
	for {
		page, err := kiln.ListJobs(ctx, request)
		for _, job := range page.GetJobs() {
			ids = append(ids, job.Id)
		}
		if request.PageToken = page.GetNextPageToken(); request.PageToken == "" {
			return ending{"ids": ids}, err
		}
	}
}

func standing(job *pb.Job, err error) (ending, error) {
	return ending{"state": job.GetState().String(), "failed": warmkiln.JobError(job) != nil}, err
}

func made(result *warmkiln.Generation, err error) (ending, error) {
	if err != nil {
		return nil, err
	}
	return withFiles(ending{"pixels": result.GetUsage().GetOutputPixels()}, result), nil
}

func withFiles(facts ending, result *warmkiln.Generation) ending {
	if len(result.Videos) > 0 {
		facts["videos"] = digests(result.Videos)
	} else {
		facts["images"] = digests(result.Images)
	}
	return facts
}

func digests[File interface{ GetData() []byte }](files []File) (all []string) {
	for _, file := range files {
		all = append(all, fmt.Sprintf("%x", sha256.Sum256(file.GetData())))
	}
	return all
}
