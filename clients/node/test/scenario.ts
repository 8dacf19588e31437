// Makes the calls that tests/languages sends on standard input, and prints how each ended.
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";

import { fromJson, type JsonValue } from "@bufbuild/protobuf";

import * as kiln from "../src/index.js";

interface Call {
  generate?: JsonValue;
  upscale?: JsonValue;
  compile?: JsonValue;
  job?: "submit" | "get" | "watch" | "wait" | "download" | "cancel" | "list";
  request: JsonValue;
  id: string;
  key?: string;
  token?: string;
  retries: number;
  timeoutMs?: number;
  cancelAtStep?: number;
}

const given = JSON.parse(readFileSync(0, "utf8"));
const [ca, certificate, key] = given.tls.map((pem: string) => Buffer.from(pem));

const digest = ({ data }: kiln.Image | kiln.Video) => createHash("sha256").update(data).digest("hex");
const files = ({ images, videos }: kiln.Generation) =>
  videos.length ? { videos: videos.map(digest) } : { images: images.map(digest) };

const stateOf = ({ state }: kiln.Job) => `JOB_STATE_${kiln.JobState[state]}`;
const standing = (job: kiln.Job) => ({ state: stateOf(job), failed: Boolean(kiln.jobError(job)) });
const made = (result: kiln.Generation) => ({ ...files(result), pixels: Number(result.usage?.outputPixels) });

async function aboutJobs(client: kiln.Client, { job, request, id, key }: Call, options: kiln.CallOptions) {
  switch (job) {
    case "submit": {
      const fields = fromJson(kiln.GenerateRequestSchema, request);
      return { id: (await client.submitJob(fields, { ...options, idempotencyKey: key })).id };
    }
    case "get":
      return standing(await client.getJob(id, options));
    case "cancel":
      return standing(await client.cancelJob(id, options));
    case "watch": {
      let heard = "";
      const ended = await client.watchJob(id, { ...options, onEvent: (each) => (heard = stateOf(each)) });
      return { ...standing(ended), heard };
    }
    case "wait":
      return made(await client.waitForJob(id, { ...options, onEvent: undefined }));
    case "download":
      return made(await client.downloadJob(id, options));
  }
  const ids = [];
  for await (const each of client.listJobs(fromJson(kiln.ListJobsRequestSchema, request), options)) ids.push(each.id);
  return { ids };
}

async function make(call: Call): Promise<object> {
  const tls = ca && { ca, certificate, key };
  const client = new kiln.Client(given.address, { tls, token: call.token, retries: call.retries });
  const stop = new AbortController();
  const options = { timeoutMs: call.timeoutMs, signal: stop.signal, requestId: "scenario" };
  try {
    if (call.job) return await aboutJobs(client, call, options);
    if (call.compile) {
      const engines = await client.compile(fromJson(kiln.CompileRequestSchema, call.compile), options);
      return { engines: engines.map((use) => use.key) };
    }
    if (call.upscale) {
      const { images } = await client.upscale(fromJson(kiln.UpscaleRequestSchema, call.upscale), options);
      return { images: images.map(digest) };
    }
    if (!call.generate) {
      const { models } = await client.listModels(options);
      const [engines, info] = await Promise.all([client.listEngines(), client.serverInfo()]);
      return { model: models[0].name, loaded: engines.length, replica: info.replica };
    }
    let steps = 0;
    const result = await client.generate(fromJson(kiln.GenerateRequestSchema, call.generate), {
      ...options,
      onEvent: (event) => {
        if (event.case?.endsWith("Chunk")) throw new Error("a listener gets no chunks");
        if (event.case === "step" && ++steps === call.cancelAtStep) stop.abort();
      },
    });
    return { ...files(result), steps, attempts: result.attempts, requestId: result.requestId };
  } catch (error) {
    if (error === stop.signal.reason) return { code: "CANCELLED", reason: "", field: "", mismatch: [] };
    if (!(error instanceof kiln.WarmkilnError)) throw error;
    return { code: error.code, reason: error.reason, field: error.field, mismatch: error.mismatch };
  } finally {
    client.close();
  }
}

const endings = [];
for (const call of given.calls) endings.push(await make(call));
console.log(JSON.stringify(endings));
