export { affinityOf } from "./affinity.js";
export { Client } from "./client.js";
export type { CallOptions, ClientOptions, GenerateOptions, Generation, SubmitOptions } from "./client.js";
export { WarmkilnError } from "./errors.js";
export { jobError } from "./jobs.js";
export * from "./generated/warmkiln/v1/engine_pb.js";
export * from "./generated/warmkiln/v1/inference_pb.js";
