import { fromStatus, type WarmkilnError } from "./errors.js";
import { type Job, JobState } from "./generated/warmkiln/v1/inference_pb.js";

export function hasEnded({ state }: Job): boolean {
  return [JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED].includes(state);
}

/** What `generate` would have rejected with, if the job failed. */
export function jobError({ state, error }: Job): WarmkilnError | undefined {
  return state === JobState.FAILED && error ? fromStatus(error) : undefined;
}
