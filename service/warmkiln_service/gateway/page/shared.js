export const byId = (id) => document.getElementById(id);

/** Strings among the children become text, never markup. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** ENGINE_STATE_LOADED is "loaded". */
export const lastWord = (constant) => constant.split("_").at(-1).toLowerCase();

/** The replies of one RPC, in protobuf's JSON. */
export async function* call(method, request = {}, signal) {
  const token = byId("token").value.trim();
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const body = JSON.stringify(request);
  const response = await fetch(`console/${method}`, { method: "POST", headers, body, signal });
  if ([401, 403].includes(response.status)) byId("token-field").hidden = false;
  if (!response.ok) {
    const isOurs = response.headers.get("content-type") === "application/json";
    throw new Error(isOurs ? (await response.json()).error.message : `HTTP ${response.status}`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const reply of lines.map((line) => JSON.parse(line))) {
      if (reply.error) throw new Error(reply.error.message);
      yield reply;
    }
  }
}

export async function all(method, request) {
  const replies = [];
  for await (const reply of call(method, request)) replies.push(reply);
  return replies;
}
