import * as order from "./form.js";
import { byId, call, element, Failure, lastWord } from "./shared.js";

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
  imageEncodingSeconds: "Image encoding",
};

const duration = (seconds) => (seconds < 1 ? `${(1000 * seconds).toFixed(0)} ms` : `${seconds.toFixed(2)} s`);

function say(text, className = "") {
  Object.assign(byId("status"), { textContent: text, className });
}

function show(mimeType, base64, alt) {
  Object.assign(byId("picture"), { src: `data:${mimeType};base64,${base64}`, alt, hidden: false });
}

/** The result's card. It keeps the last finished picture until there is another. */
export class Result {
  #last = null;

  constructor() {
    byId("reuse").onclick = () => {
      order.form.elements.seed.value = this.#last.done.images[0].seed ?? 0;
      order.form.elements.seed.focus();
    };
  }

  async draw(signal) {
    order.unmark();
    try {
      this.#last = await drawn(order.request(), signal);
      this.#show();
    } catch (error) {
      this.#show();
      if (signal.aborted) say("Stopped");
      else if (!order.mark(error)) {
        say(error.message, "error");
        byId("status").scrollIntoView({ block: "nearest" });
      }
    }
  }

  #show() {
    byId("progress").value = this.#last ? 1 : 0;
    byId("picture").hidden = byId("account").hidden = byId("actions").hidden = !this.#last;
    byId("caption").textContent = this.#last?.prompt ?? "";
    if (!this.#last) return say("Type a prompt, and press Generate.");
    const { done, base64, prompt } = this.#last;
    const [{ mimeType, seed = 0 }] = done.images;
    show(mimeType, base64, prompt);
    Object.assign(byId("save"), { href: byId("picture").src, download: `warmkiln-${seed}.png` });
    byId("reuse").textContent = `Reuse seed ${seed}`;
    account(done);
  }
}

async function drawn(request, signal) {
  const prompt = request.prompt ?? "";
  byId("progress").value = 0;
  say("Sending…");
  let [bytes, finished] = ["", null];
  for await (const event of call("GenerateStream", { request, previewEvery: 1 }, signal)) {
    const { queued, compiling, step, preview, imageChunk, done } = event;
    if (queued) say(`Accepted, with ${queued.ahead ?? 0} ahead`);
    if (compiling) say(`Waiting for the ${compiling.component}: ${lastWord(compiling.state)}`);
    if (step) {
      say(`Step ${step.step} of ${step.total}`);
      byId("progress").value = step.step / step.total;
    }
    if (preview) {
      show(preview.images[0].mimeType, preview.images[0].data, "A preview");
      byId("caption").textContent = prompt;
      byId("account").hidden = byId("actions").hidden = true;
      byId("warnings").replaceChildren();
    }
    if (imageChunk) bytes += atob(imageChunk.data);
    if (done) finished = { done, base64: btoa(bytes), prompt };
  }
  if (!finished) throw new Failure({ code: "unavailable" });
  return finished;
}

function account({ images: [image], engines = [], timings, warnings = [] }) {
  const size = `${image.width}×${image.height}`;
  const caught = image.safety === "SAFETY_BLOCKED" ? ", caught by the safety checker" : "";
  say(`${size} in ${duration(timings.totalSeconds)}, from seed ${image.seed ?? 0}${caught}`);
  byId("warnings").replaceChildren(...warnings.map((text) => element("li", {}, text)));
  byId("engines").replaceChildren(...engines.map(engineLine));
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
