import { setTimeout as sleep } from "node:timers/promises";

import { WarmkilnError } from "./errors.js";

const LONGEST_WAIT_MS = 120_000;
export const MAX_RETRIES = 100;

/** One call's. */
export interface RetryPolicy {
  retries: number;
  failures: number;
  /** In milliseconds since 1970, or Infinity. */
  deadline: number;
  signal?: AbortSignal;
}

/** For a watch that has been answered: the address is right, so wait out a restart. */
export function persist(policy: RetryPolicy): void {
  if (policy.retries > 0) [policy.retries, policy.failures] = [MAX_RETRIES, 0];
}

export async function retrying<T>(policy: RetryPolicy, attempt: (number: number) => Promise<T>): Promise<T> {
  for (let number = 1; ; number++) {
    try {
      return await attempt(number);
    } catch (error) {
      if (!mayPass(error)) throw error;
      policy.failures++;
      const { retries, failures, deadline, signal } = policy;
      // A full queue empties, so the deadline is the limit if there is one.
      const waitsItsTurn = retries > 0 && deadline < Infinity && error.code === "RESOURCE_EXHAUSTED";
      if (failures > retries && !waitsItsTurn) throw error;
      const backoff = Math.min(100 * 2 ** failures, 10_000);
      // Spread, so that callers who failed together do not come back together.
      const wait = Math.max(error.retryAfterMs ?? 0, backoff) * (1 + Math.random() / 2);
      if (Date.now() + wait >= deadline) throw error;
      await sleep(wait, undefined, { signal }).catch(() => signal?.throwIfAborted());
    }
  }
}

function mayPass(error: unknown): error is WarmkilnError {
  if (!(error instanceof WarmkilnError) || (error.retryAfterMs ?? 0) > LONGEST_WAIT_MS) return false;
  const isBusy = error.code === "RESOURCE_EXHAUSTED" && error.retryAfterMs !== undefined;
  return isBusy || error.code === "UNAVAILABLE";
}
