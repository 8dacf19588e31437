import { randomBytes } from "node:crypto";

import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { DescMessage, DescMethod, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";

import { affinityOf } from "./affinity.js";
import { fromRpc, WarmkilnError } from "./errors.js";
import { checkFields, checkKeys, invalid } from "./fields.js";
import type { EngineStatus, EngineUse } from "./generated/warmkiln/v1/engine_pb.js";
import * as pb from "./generated/warmkiln/v1/inference_pb.js";
import { retrying } from "./retries.js";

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
  /** Gets the events of each attempt, but for the images and the last. */
  onEvent?: (event: Event) => void;
}

export interface GenerateOptions extends CallOptions<pb.GenerateStreamResponse["event"]> {
  previewEvery?: number;
}

/** A response whose images are whole, and how often this client sent its request. */
export type Generation = pb.GenerateResponse & { attempts: number };

type Method<In extends DescMessage, Out extends DescMessage> = DescMethod & { input: In; output: Out };

const RPC = pb.InferenceService.method;
const SEEDS = 2n ** 53n - 2n ** 32n; // below this, a batch's seeds survive JSON
const CALL_OPTIONS = ["timeoutMs", "signal", "requestId", "onEvent"];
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
    if (!Number.isInteger(retries) || retries < 0 || retries > 100) {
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

  /** Makes images, of any size. With no seed it picks one, so that a retry draws the same. */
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

  #call<In extends DescMessage, Out extends DescMessage, Result>(
    method: Method<In, Out>,
    request: MessageInitShape<In>,
    { timeoutMs = Infinity, signal, requestId }: CallOptions,
    affinity: string | undefined,
    read: (replies: AsyncIterable<MessageShape<Out>>, attempt: number) => Promise<Result>,
  ): Promise<Result> {
    if (requestId && !/^[ -~]+$/.test(requestId)) throw invalid("requestId", "must be printable ASCII");
    const headers = new grpc.Metadata();
    if (this.#token) headers.set("authorization", `Bearer ${this.#token}`);
    if (affinity) headers.set("x-warmkiln-affinity", affinity);
    if (requestId) headers.set("x-request-id", requestId);
    const bytes = encode(method.input, request);
    const policy = { retries: this.#retries, deadline: Date.now() + timeoutMs, signal };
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

/** Reads a stream whose images come in chunks. */
function assembling({ onEvent }: CallOptions<pb.GenerateStreamResponse["event"]>) {
  return async (replies: AsyncIterable<pb.GenerateStreamResponse>, attempts: number): Promise<Generation> => {
    const chunks: Uint8Array[][] = [];
    let done: pb.GenerateResponse | undefined;
    for await (const { event } of replies) {
      if (event.case === "imageChunk") (chunks[event.value.index] ??= []).push(event.value.data);
      else if (event.case === "done") done = event.value;
      else onEvent?.(event);
    }
    if (!done) throw new WarmkilnError("DATA_LOSS", "the stream ended early: send the request again");
    done.images.forEach((image, index) => (image.data = Buffer.concat(chunks[index])));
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
