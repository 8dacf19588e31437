import { mark, unmark } from "./marks.js";
import { all, byId, call, element, Failure, lastWord } from "./shared.js";

const STAGES = {
  queueSeconds: "Queue",
  modelLoadSeconds: "Model load",
  engineFetchSeconds: "Engine fetch",
  compileWaitSeconds: "Compile wait",
  bindSeconds: "Bind",
  offloadSeconds: "Offload",
  textSeconds: "Text",
  denoiseSeconds: "Denoise",
  decodeSeconds: "Decode",
  upscaleSeconds: "Upscale",
  imageEncodingSeconds: "Encoding",
};

const LOST = "This request made no picture, because the server went away. Send it again once the server is back.";

const duration = (seconds) => (seconds < 1 ? `${(1000 * seconds).toFixed(0)} ms` : `${seconds.toFixed(2)} s`);

function say(text, className = "") {
  Object.assign(byId("status"), { textContent: text, className });
}

function show(src, alt) {
  Object.assign(byId("picture"), { src, alt, hidden: false });
  hideVideo();
}

function play(src, ariaLabel) {
  Object.assign(byId("video"), { src, ariaLabel, hidden: false });
  byId("picture").hidden = true;
}

/** It lets go of its file too, or its sound would go on. */
function hideVideo() {
  const video = byId("video");
  video.hidden = true;
  if (!video.src) return;
  for (const name of ["src", "aria-label"]) video.removeAttribute(name);
  video.load();
}

const fileOf = ({ images, videos }) => (videos ?? images)[0];
const nounFor = ({ videos }) => (videos ? "video" : "picture");
const fade = (isEarlier) => ["picture", "video"].forEach((id) => byId(id).classList.toggle("earlier", isEarlier));

/** The result's card. It keeps the last finished picture or video until there is another. */
export class Result {
  #order;
  #last = null;
  #request = null; // the last that was sent
  #compiling = null;

  constructor(order) {
    this.#order = order;
    const reuseSeed = () => (order.fields.seed.value = fileOf(this.#last.done).seed ?? 0);
    const addTo = (pictures) => () => {
      pictures.add(this.#last.blob);
      pictures.image.scrollIntoView({ block: "center" });
    };
    byId("reuse").onclick = () => {
      reuseSeed();
      order.fields.seed.focus();
    };
    byId("reuse-all").onclick = async () => {
      await order.restore(this.#last.settings);
      reuseSeed();
      order.fields.prompt.focus();
    };
    byId("as-start").onclick = addTo(order.start);
    byId("as-reference").onclick = addTo(order.references);
  }

  get blob() {
    return this.#last.blob;
  }

  draw(signal) {
    return this.#run(signal, async () => {
      const settings = this.#order.settings();
      const request = (this.#request = await this.#order.request());
      const caption = request.prompt ?? "";
      return { ...(await received("GenerateStream", { request, previewEvery: 1 }, caption, signal)), settings };
    });
  }

  upscale(blob, signal) {
    return this.#run(signal, async () => {
      const request = await this.#order.upscaling(blob);
      this.#request = { upscaler: request.name };
      return received("UpscaleStream", { request }, `Upscaled with ${request.name}`, signal);
    });
  }

  /** Also what is only hidden. */
  forget() {
    URL.revokeObjectURL(this.#last?.url);
    this.#last = this.#request = null;
    for (const id of ["warnings", "engines", "timings", "usage", "reuse"]) byId(id).replaceChildren();
    for (const name of ["src", "alt"]) byId("picture").removeAttribute(name);
    for (const name of ["href", "download"]) byId("save").removeAttribute(name);
    hideVideo();
    this.#show();
  }

  async #run(signal, work) {
    unmark();
    try {
      const made = await work();
      URL.revokeObjectURL(this.#last?.url);
      this.#last = { ...made, url: URL.createObjectURL(made.blob) };
      this.#show();
    } catch (error) {
      this.#show();
      if (signal.aborted) this.#endWith("Stopped");
      else if (!mark(error, ...(error.isAMiss ? [this.#compileButton()] : []))) {
        this.#endWith(error.isAway ? LOST : error.message, "error");
      }
    }
  }

  /** So that the picture of an earlier request cannot pass for this one's. */
  #endWith(text, className) {
    say(text, className);
    setAside();
    byId("progress").value = 0;
    byId("caption").textContent = this.#last ? `An earlier ${nounFor(this.#last.done)}: ${this.#last.caption}` : "";
    byId("status").scrollIntoView({ block: "nearest" });
  }

  #compileButton() {
    const { upscaler } = this.#request;
    const wanted = upscaler ? { kinds: [{ task: "upscale", upscaler }] } : { requests: [this.#request] };
    const button = element("button", { type: "button" }, "Compile this request");
    button.onclick = async () => {
      Object.assign(button, { disabled: true, textContent: "Compiling…" });
      try {
        await all("Compile", wanted, this.#onlyCompile());
        if (button.isConnected) unmark();
        say("Its engines are ready. Send it again.");
      } catch (error) {
        if (button.isConnected) mark({ field: "miss_policy", message: error.message }, this.#compileButton());
      }
    };
    return button;
  }

  /** The page holds one connection for these. The server goes on with an earlier one's builds. */
  #onlyCompile() {
    this.#compiling?.abort();
    this.#compiling = new AbortController();
    return this.#compiling.signal;
  }

  #show() {
    byId("progress").value = this.#last ? 1 : 0;
    byId("picture").hidden = byId("account").hidden = byId("actions").hidden = !this.#last;
    fade(false);
    byId("caption").textContent = this.#last?.caption ?? "";
    if (!this.#last) return say("Type a prompt, and press Generate.");
    const { done, url, caption, settings } = this.#last;
    const { seed = 0 } = fileOf(done);
    (done.videos ? play : show)(url, caption);
    const download = `warmkiln-${settings ? seed : "upscaled"}.${done.videos ? "mp4" : "png"}`;
    Object.assign(byId("save"), { href: url, download, textContent: `Save ${nounFor(done)}` });
    byId("actions").classList.toggle("of-a-video", Boolean(done.videos));
    byId("reuse").textContent = `Reuse seed ${seed}`;
    byId("reuse").hidden = byId("reuse-all").hidden = !settings;
    account(done, settings ? `, from seed ${seed}` : "");
  }
}

function setAside() {
  byId("account").hidden = true;
  byId("warnings").replaceChildren();
  fade(true);
}

async function received(method, sent, caption, signal) {
  byId("progress").value = 0;
  byId("actions").hidden = true;
  setAside();
  say("Sending…");
  const chunks = [];
  let finished = null;
  for await (const event of call(method, sent, signal)) {
    const { queued, compiling, step, preview, imageChunk, videoChunk, done } = event;
    if (queued) {
      say(`Accepted, with ${queued.ahead ?? 0} ahead`);
      byId("status").scrollIntoView({ block: "nearest" });
    }
    if (compiling) say(`Waiting for the ${compiling.component}: ${lastWord(compiling.state)}`);
    if (step) {
      say(`${step.passName === "upscale" ? "Tile" : "Step"} ${step.step} of ${step.total}`);
      byId("progress").value = step.step / step.total;
    }
    if (preview) {
      show(`data:${preview.images[0].mimeType};base64,${preview.images[0].data}`, "A preview");
      fade(false);
      byId("caption").textContent = caption;
    }
    if (imageChunk || videoChunk) chunks.push(bytesOf((imageChunk ?? videoChunk).data));
    if (done) finished = { done, caption, blob: new Blob(chunks, { type: fileOf(done).mimeType }) };
  }
  if (!finished) throw new Failure({ code: "unavailable" });
  return finished;
}

function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

function account(done, origin) {
  const { engines = [], timings, usage = {}, warnings = [] } = done;
  const { width, height, frames, fps, safety } = fileOf(done);
  const size = `${width}×${height}${frames ? `, ${frames} frames at ${fps} fps,` : ""}`;
  const caught = safety === "SAFETY_BLOCKED" ? ", caught by the safety checker" : "";
  say(`${size} in ${duration(timings.totalSeconds)}${origin}${caught}`);
  byId("warnings").replaceChildren(...warnings.map((text) => element("li", {}, text)));
  byId("engines").replaceChildren(...engines.map(engineLine));
  const { deviceSeconds = 0, outputPixels = 0, caller } = usage;
  const cost = `${duration(deviceSeconds)} of device time, ${Number(outputPixels).toLocaleString("en")} pixels`;
  byId("usage").textContent = `Usage: ${cost}${caller ? `, for ${caller}` : ""}`;
  const spent = Object.entries(STAGES).filter(([name]) => timings[name] >= 0.0005);
  byId("timings").replaceChildren(
    ...spent.map(([name, label]) =>
      element(
        "tr",
        {},
        element("th", { scope: "row" }, label),
        element("td", {}, element("progress", { value: timings[name] / timings.totalSeconds, ariaLabel: label })),
        element("td", {}, duration(timings[name])),
      ),
    ),
  );
}

function engineLine({ component, backend, precision, outcome, reason = "" }) {
  const state = element("b", {}, lastWord(outcome));
  state.dataset.state = state.textContent;
  return element("li", {}, `${component}: `, state, ` (${backend}, ${precision})`, element("small", {}, reason));
}
