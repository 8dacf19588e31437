import { createHash } from "node:crypto";

import type { Shape } from "./generated/warmkiln/v1/engine_pb.js";
import type { CompileRequest, GenerateRequest } from "./generated/warmkiln/v1/inference_pb.js";

/** The `x-warmkiln-affinity` header. A Compile has one only if it is for one shape. */
export function affinityOf(request: GenerateRequest | CompileRequest): string | undefined {
  if (request.$typeName === "warmkiln.v1.GenerateRequest") {
    return digest(request.model, request, loraNames(request));
  }
  const { model, shapes, requests, profiles } = request;
  if (profiles.length > 0 || shapes.length + requests.length !== 1) return undefined;
  if (shapes.length > 0) return digest(model, shapes[0], []);
  return digest(requests[0].model || model, requests[0], loraNames(requests[0]));
}

function loraNames({ loras, prompt }: GenerateRequest): string[] {
  const tagged = [...prompt.matchAll(/<(?:lora|lyco):([^<>:]*)/gi)];
  return [...loras.map((each) => each.name), ...tagged.map(([, name]) => withoutSpaces(name))];
}

function withoutSpaces(name: string): string {
  return /[^ ](?:.*[^ ])?/s.exec(name)?.[0] ?? "";
}

function digest(model: string, size: GenerateRequest | Shape, loras: string[]): string {
  const names = [...new Set(loras)].map((name) => Buffer.from(name)).sort(Buffer.compare);
  const lines = [model, `${size.width}x${size.height}x${size.batchSize || 1}`, ...names];
  return createHash("sha256").update(`${lines.join("\n")}\n`).digest("hex").slice(0, 16);
}
