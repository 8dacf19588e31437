import { fromBinary } from "@bufbuild/protobuf";
import { type Any, BytesValueSchema, durationMs, DurationSchema } from "@bufbuild/protobuf/wkt";
import { type ServiceError, status } from "@grpc/grpc-js";

import { ErrorInfoSchema, StatusSchema } from "./generated/details_pb.js";

type Facts = Partial<Pick<WarmkilnError, "reason" | "field" | "mismatch" | "retryAfterMs">>;

/** How a call fails. Its message names the cause and the fix. */
export class WarmkilnError extends Error {
  override readonly name = "WarmkilnError";
  /** gRPC's code by name, such as "INVALID_ARGUMENT". */
  readonly code: keyof typeof status;
  /** Finer than the code, such as "ENGINE_MISS". Empty if no warmkiln server sent the error. */
  readonly reason: string;
  /** The request's field at fault, as the proto names it. */
  readonly field: string;
  /** For ENGINE_MISS: the key fields that differ from the nearest engine's. */
  readonly mismatch: string[];
  /** Set if waiting can help. */
  readonly retryAfterMs: number | undefined;

  constructor(code: keyof typeof status, message: string, facts: Facts = {}) {
    super(message);
    this.code = code;
    this.reason = facts.reason ?? "";
    this.field = facts.field ?? "";
    this.mismatch = facts.mismatch ?? [];
    this.retryAfterMs = facts.retryAfterMs;
  }
}

export function fromRpc({ code, details, metadata }: ServiceError): WarmkilnError {
  const [packed] = metadata.get("grpc-status-details-bin") as Buffer[];
  const facts = factsOf(packed ? fromBinary(StatusSchema, packed).details : []);
  const [delay] = metadata.get("grpc-retry-pushback-ms");
  // Ours have a reason. This is how a proxy's reset arrives, when a server dies.
  const wasCut = code === status.INTERNAL && !facts.reason;
  const retryAfterMs = delay === undefined ? undefined : Number(delay);
  return new WarmkilnError(wasCut ? "UNAVAILABLE" : nameOf(code), details, { ...facts, retryAfterMs });
}

/** From the fields of a google.rpc.Status. */
export function fromStatus({ code, message, details }: { code: number; message: string; details: Any[] }): WarmkilnError {
  const retry = details.find((each) => each.typeUrl.endsWith("/google.rpc.RetryInfo"));
  // On the wire it is a BytesValue: one field, which holds a Duration.
  const delay = retry && fromBinary(DurationSchema, fromBinary(BytesValueSchema, retry.value).value);
  return new WarmkilnError(nameOf(code), message, { ...factsOf(details), retryAfterMs: delay && durationMs(delay) });
}

function nameOf(code: number): keyof typeof status {
  return (status[code] ?? "UNKNOWN") as keyof typeof status;
}

function factsOf(details: Any[]): Facts {
  const found = details.find((each) => each.typeUrl.endsWith("/google.rpc.ErrorInfo"));
  const info = found && fromBinary(ErrorInfoSchema, found.value);
  return { reason: info?.reason, field: info?.metadata.field, mismatch: info?.metadata.mismatch?.split(",") };
}
