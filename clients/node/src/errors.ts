import { fromBinary } from "@bufbuild/protobuf";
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
  const attached = packed ? fromBinary(StatusSchema, packed).details : [];
  const found = attached.find((each) => each.typeUrl.endsWith("/google.rpc.ErrorInfo"));
  const info = found && fromBinary(ErrorInfoSchema, found.value);
  const [delay] = metadata.get("grpc-retry-pushback-ms");
  // Ours have a reason. This is how a proxy's reset arrives, when a server dies.
  const wasCut = code === status.INTERNAL && !info;
  return new WarmkilnError(wasCut ? "UNAVAILABLE" : (status[code] as keyof typeof status), details, {
    reason: info?.reason,
    field: info?.metadata.field,
    mismatch: info?.metadata.mismatch?.split(","),
    retryAfterMs: delay === undefined ? undefined : Number(delay),
  });
}
