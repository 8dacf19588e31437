import { randomBytes, randomUUID } from "node:crypto";

import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { DescMessage, DescMethod, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";

import { affinityOf } from "./affinity.js";
import { fromRpc, WarmkilnError } from "./errors.js";
import { checkFields, checkKeys, invalid } from "./fields.js";
import type { EngineStatus, EngineUse } from "./generated/warmkiln/v1/engine_pb.js";
import * as pb from "./generated/warmkiln/v1/inference_pb.js";
import { hasEnded, jobError } from "./jobs.js";
import { MAX_RETRIES, persist, retrying, type RetryPolicy } from "./retries.js";

export interface ClientOptions {
  /** A bearer token. */
  token?: string;
  /** In PEM. `{}` trusts the public authorities. Left out, the connection is not encrypted. */
  tls?: { ca?: Buffer; certificate?: Buffer; key?: Buffer };
  /** How often to send a call again, if the server is busy or away: 0 to 100, and 3 unless set. */
  retries?: number;
}

export interface CallOptions<Event = never> {
  /** For all attempts together. */
  timeoutMs?: number;
  /** Stops the server's work, and rejects with the signal's reason. */
  signal?: AbortSignal;
  requestId?: string;
  /** Gets the events of each attempt, but for the files' chunks and the last. */
  onEvent?: (event: Event) => void;
}

export interface GenerateOptions extends CallOptions<pb.GenerateStreamResponse["event"]> {
  previewEvery?: number;
}

export interface SubmitOptions extends CallOptions {
  /** The same key gives the same job again. Left out, one is made up, so that a retry makes no second job. */
  idempotencyKey?: string;
}

/** A response whose images or videos are whole, and how often this client sent its request. */
export type Generation = pb.GenerateResponse & { attempts: number };

type Method<In extends DescMessage, Out extends DescMessage> = DescMethod & { input: In; output: Out };

const RPC = pb.InferenceService.method;
const SEEDS = 2n ** 53n - 2n ** 32n; // below this, a batch's seeds survive JSON
const UNARY_OPTIONS = ["timeoutMs", "signal", "requestId"];
const CALL_OPTIONS = [...UNARY_OPTIONS, "onEvent"];
const CHANNEL = {
  "grpc.keepalive_time_ms": 30_000,
  "grpc.initial_reconnect_backoff_ms": 200,
  "grpc.max_reconnect_backoff_ms": 2_000,
  "grpc.use_local_subchannel_pool": 1,
};

export class Client {
  readonly #channel: grpc.Client;
  readonly #token: string | undefined;
  readonly #retries: number;

  constructor(address = "127.0.0.1:50051", { token, tls, retries = 3 }: ClientOptions = {}) {
    if (!Number.isInteger(retries) || retries < 0 || retries > MAX_RETRIES) {
      throw invalid("retries", "must be a whole number from 0 to 100");
    }
    if (token !== undefined && !/^[!-~]{16,4096}$/.test(token)) {
      throw invalid("token", "must be 16 to 4,096 printable ASCII characters, with no space");
    }
    const credentials = tls
      ? grpc.credentials.createSsl(tls.ca, tls.key, tls.certificate)
      : grpc.credentials.createInsecure();
    this.#channel = new grpc.Client(address, credentials, CHANNEL);
    this.#token = token;
    this.#retries = retries;
  }

  close(): void {
    this.#channel.close();
  }

  /** Makes images or videos, of any size. With no seed it picks one, so that a retry draws the same. */
  async generate(
    fields: MessageInitShape<typeof pb.GenerateRequestSchema>,
    options: GenerateOptions = {},
  ): Promise<Generation> {
    checkFields(pb.GenerateRequestSchema, fields);
    checkKeys(options, [...CALL_OPTIONS, "previewEvery"]);
    const request = { ...create(pb.GenerateRequestSchema, fields) };
    request.seed ??= randomBytes(8).readBigUInt64BE() % SEEDS;
    const sent = { request, previewEvery: options.previewEvery };
    return this.#call(RPC.generateStream, sent, options, affinityOf(request), assembling(options));
  }

  /** Enlarges one picture, to any size. */
  async upscale(
    fields: MessageInitShape<typeof pb.UpscaleRequestSchema>,
    options: CallOptions<pb.GenerateStreamResponse["event"]> = {},
  ): Promise<Generation> {
    checkFields(pb.UpscaleRequestSchema, fields);
    checkKeys(options, CALL_OPTIONS);
    return this.#call(RPC.upscaleStream, { request: fields }, options, undefined, assembling(options));
  }

  /** Stores a request, which runs whether or not this client stays. */
  async submitJob(
    fields: MessageInitShape<typeof pb.GenerateRequestSchema>,
    options: SubmitOptions = {},
  ): Promise<pb.Job> {
    checkFields(pb.GenerateRequestSchema, fields);
    checkKeys(options, [...UNARY_OPTIONS, "idempotencyKey"]);
    // The server picks a missing seed. One picked here would make a repeat another request.
    const request = create(pb.GenerateRequestSchema, fields);
    const sent = { request, idempotencyKey: options.idempotencyKey || randomUUID() };
    return this.#call(RPC.submitJob, sent, options, affinityOf(request), only);
  }

  /** Where it stands. Its files have no data: `downloadJob` gives that. */
  async getJob(id: string, options: CallOptions = {}): Promise<pb.Job> {
    checkJobCall(id, options, UNARY_OPTIONS);
    return this.#call(RPC.getJob, { id, omitData: true }, options, undefined, only);
  }

  /** Gives the job to `onEvent` as it changes, and resolves once it has ended in any way. */
  async watchJob(id: string, options: CallOptions<pb.Job> = {}): Promise<pb.Job> {
    return this.#watch(id, options, this.#policy(options));
  }

  /** Watches it, and then resolves or rejects as `generate` would have. */
  async waitForJob(id: string, options: CallOptions<pb.Job> = {}): Promise<Generation> {
    const policy = this.#policy(options);
    const error = jobError(await this.#watch(id, options, policy));
    if (error) throw error;
    return this.#call(RPC.downloadJob, { id }, options, undefined, assembling({}), policy);
  }

  /** The result of a job that has ended, of any size. */
  async downloadJob(id: string, options: CallOptions = {}): Promise<Generation> {
    checkJobCall(id, options, UNARY_OPTIONS);
    return this.#call(RPC.downloadJob, { id }, options, undefined, assembling({}));
  }

  /** One that has ended stays as it is. */
  async cancelJob(id: string, options: CallOptions = {}): Promise<pb.Job> {
    checkJobCall(id, options, UNARY_OPTIONS);
    return this.#call(RPC.cancelJob, { id }, options, undefined, only);
  }

  /** The newest first. Each page is fetched as it is reached, and has its own timeout. */
  async *listJobs(
    fields: MessageInitShape<typeof pb.ListJobsRequestSchema> = {},
    options: CallOptions = {},
  ): AsyncGenerator<pb.Job> {
    checkFields(pb.ListJobsRequestSchema, fields);
    checkKeys(options, UNARY_OPTIONS);
    if (typeof (fields.state ?? 0) !== "number") throw invalid("state", "must be a JobState, such as JobState.QUEUED");
    const request = { ...create(pb.ListJobsRequestSchema, fields) };
    do {
      const page = await this.#call(RPC.listJobs, request, options, undefined, only);
      yield* page.jobs;
      request.pageToken = page.nextPageToken;
    } while (request.pageToken);
  }

  /** Gets engines ready before traffic. A dry run reports through `onEvent`. */
  async compile(
    fields: MessageInitShape<typeof pb.CompileRequestSchema> = {},
    options: CallOptions<pb.CompileResponse["event"]> = {},
  ): Promise<EngineUse[]> {
    checkFields(pb.CompileRequestSchema, fields);
    checkKeys(options, CALL_OPTIONS);
    const request = create(pb.CompileRequestSchema, fields);
    return this.#call(RPC.compile, request, options, affinityOf(request), async (replies) => {
      const engines = [];
      for await (const { event } of replies) {
        if (event.case === "engine") engines.push(event.value);
        options.onEvent?.(event);
      }
      return engines;
    });
  }

  async listModels(options: CallOptions = {}): Promise<pb.ListModelsResponse> {
    return this.#call(RPC.listModels, {}, options, undefined, only);
  }

  async listEngines(options: CallOptions = {}): Promise<EngineStatus[]> {
    return (await this.#call(RPC.listEngines, {}, options, undefined, only)).engines;
  }

  async serverInfo(options: CallOptions = {}): Promise<pb.GetServerInfoResponse> {
    return this.#call(RPC.getServerInfo, {}, options, undefined, only);
  }

  #watch(id: string, options: CallOptions<pb.Job>, policy: RetryPolicy): Promise<pb.Job> {
    checkJobCall(id, options, CALL_OPTIONS);
    const read = async (replies: AsyncIterable<pb.Job>) => {
      let last: pb.Job | undefined;
      for await (last of replies) {
        persist(policy);
        options.onEvent?.(last);
      }
      if (last && hasEnded(last)) return last;
      // A replica that stops may close the stream with no error.
      throw new WarmkilnError("UNAVAILABLE", "the watch ended before the job did: watch it again");
    };
    return this.#call(RPC.watchJob, { id, omitData: true }, options, undefined, read, policy);
  }

  #policy({ timeoutMs = Infinity, signal }: CallOptions): RetryPolicy {
    return { retries: this.#retries, failures: 0, deadline: Date.now() + timeoutMs, signal };
  }

  #call<In extends DescMessage, Out extends DescMessage, Result>(
    method: Method<In, Out>,
    request: MessageInitShape<In>,
    options: CallOptions,
    affinity: string | undefined,
    read: (replies: AsyncIterable<MessageShape<Out>>, attempt: number) => Promise<Result>,
    policy = this.#policy(options),
  ): Promise<Result> {
    const { requestId } = options;
    if (requestId && !/^[ -~]+$/.test(requestId)) throw invalid("requestId", "must be printable ASCII");
    const headers = new grpc.Metadata();
    if (this.#token) headers.set("authorization", `Bearer ${this.#token}`);
    if (affinity) headers.set("x-warmkiln-affinity", affinity);
    if (requestId) headers.set("x-request-id", requestId);
    const bytes = encode(method.input, request);
    return retrying(policy, (attempt) => read(this.#replies(method, bytes, headers, policy), attempt));
  }

  /** On the wire, a unary reply is a stream of one. */
  async *#replies<Out extends DescMessage>(
    method: Method<DescMessage, Out>,
    request: Buffer,
    headers: grpc.Metadata,
    { deadline, signal }: { deadline: number; signal?: AbortSignal },
  ): AsyncGenerator<MessageShape<Out>> {
    signal?.throwIfAborted();
    const path = `/${method.parent.typeName}/${method.name}`;
    const decode = (bytes: Buffer) => fromBinary(method.output, bytes);
    const call = this.#channel.makeServerStreamRequest(path, (bytes) => bytes, decode, request, headers, { deadline });
    const cancel = () => call.cancel();
    signal?.addEventListener("abort", cancel);
    try {
      yield* call;
    } catch (error) {
      signal?.throwIfAborted();
      throw fromRpc(error as grpc.ServiceError);
    } finally {
      signal?.removeEventListener("abort", cancel);
      call.on("error", () => {}).cancel(); // if a listener threw, its error is the one to report
    }
  }
}

function checkJobCall(id: unknown, options: object, known: string[]): void {
  if (typeof id !== "string") throw invalid("id", "must be a string: give the job's id");
  checkKeys(options, known);
}

/** Reads a stream whose images or videos come in chunks. */
function assembling({ onEvent }: CallOptions<pb.GenerateStreamResponse["event"]>) {
  return async (replies: AsyncIterable<pb.GenerateStreamResponse>, attempts: number): Promise<Generation> => {
    const chunks: Uint8Array[][] = [];
    let done: pb.GenerateResponse | undefined;
    for await (const { event } of replies) {
      if (event.case === "imageChunk" || event.case === "videoChunk") {
        (chunks[event.value.index] ??= []).push(event.value.data);
      } else if (event.case === "done") done = event.value;
      else onEvent?.(event);
    }
    if (!done) throw new WarmkilnError("DATA_LOSS", "the stream ended early: send the request again");
    // A response has only one of the two.
    [...done.images, ...done.videos].forEach((file, index) => (file.data = Buffer.concat(chunks[index])));
    return { ...done, attempts };
  };
}

function encode<In extends DescMessage>(schema: In, request: MessageInitShape<In>): Buffer {
  try {
    return Buffer.from(toBinary(schema, create(schema, request)));
  } catch (error) {
    throw new WarmkilnError("INVALID_ARGUMENT", (error as Error).message);
  }
}

async function only<Reply>(replies: AsyncIterable<Reply>): Promise<Reply> {
  const all = [];
  for await (const reply of replies) all.push(reply);
  return all[0];
}
