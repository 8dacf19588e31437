export const byId = (id) => document.getElementById(id);

/** Strings among the children become text, never markup. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** ENGINE_STATE_LOADED is "loaded". */
export const lastWord = (constant) => constant.split("_").at(-1).toLowerCase();

export const AWAY = "The server is away. This page tries again by itself.";

/** A call that failed, in the page's own words. */
export class Failure extends Error {
  constructor({ message, code = "", field = "" }) {
    const token = byId("token").value.trim();
    const ours = {
      unavailable: AWAY,
      token_changed: "",
      unauthenticated: token
        ? "The server does not know this token. Check the Token field."
        : "The server needs a token. Type it into the Token field.",
      permission_denied: "This token may not compile. Type one that may into the Token field.",
      engine_miss: message?.replace(/\. Call Compile first.*/, ". Compile it, or choose “Serve now”."),
    };
    super(ours[code] ?? message);
    this.isAway = ["unavailable", "token_changed"].includes(code);
    this.isAMiss = code === "engine_miss";
    this.field = this.isAMiss ? "miss_policy" : field;
  }
}

/** The replies of one RPC, in protobuf's JSON. It throws only a Failure. A change of token ends it. */
export async function* call(method, request = {}, signal) {
  const token = byId("token").value.trim();
  if (/[^ -~]/.test(token)) throw new Failure({ code: "unauthenticated" }); // no header can hold it
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const body = JSON.stringify(request);
  const retyped = new AbortController();
  const onToken = () => retyped.abort();
  byId("token").addEventListener("input", onToken);
  try {
    const either = AbortSignal.any(signal ? [signal, retyped.signal] : [retyped.signal]);
    const response = await fetch(`console/${method}`, { method: "POST", headers, body, signal: either });
    if ([401, 403].includes(response.status)) byId("token-field").hidden = false;
    if (!response.ok) {
      const isOurs = response.headers.get("content-type") === "application/json";
      const fromAProxy = { message: `HTTP ${response.status}`, code: response.status > 501 ? "unavailable" : "" };
      throw new Failure(isOurs ? (await response.json()).error : fromAProxy);
    }
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", piece; !(piece = await reader.read()).done; ) {
      const lines = (rest + piece.value).split("\n");
      rest = lines.pop();
      for (const reply of lines.map((line) => JSON.parse(line))) {
        retyped.signal.throwIfAborted();
        if (reply.error) throw new Failure(reply.error);
        yield reply;
      }
    }
    retyped.signal.throwIfAborted();
  } catch (error) {
    if (retyped.signal.aborted) throw new Failure({ code: "token_changed" });
    throw error instanceof Failure ? error : new Failure({ code: "unavailable" });
  } finally {
    byId("token").removeEventListener("input", onToken);
  }
}

export async function all(method, request, signal) {
  const replies = [];
  for await (const reply of call(method, request, signal)) replies.push(reply);
  return replies;
}
