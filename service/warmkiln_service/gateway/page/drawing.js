import { byId, call, element, lastWord } from "./shared.js";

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

export async function draw(request, signal) {
  byId("caption").textContent = request.prompt ?? "";
  byId("account").hidden = byId("picture").hidden = true;
  byId("warnings").replaceChildren();
  byId("progress").value = 0;
  say("Sending…");
  let bytes = "";
  try {
    for await (const event of call("GenerateStream", { request, previewEvery: 1 }, signal)) {
      const { queued, compiling, step, preview, imageChunk, done } = event;
      if (queued) say(`Accepted, with ${queued.ahead ?? 0} ahead`);
      if (compiling) say(`Waiting for the ${compiling.component}: ${lastWord(compiling.state)}`);
      if (step) {
        say(`Step ${step.step} of ${step.total}`);
        byId("progress").value = step.step / step.total;
      }
      if (preview) show(preview.images[0].mimeType, preview.images[0].data, "A preview");
      if (imageChunk) bytes += atob(imageChunk.data);
      if (done) {
        show(done.images[0].mimeType, btoa(bytes), request.prompt ?? "");
        account(done);
      }
    }
  } catch (error) {
    if (signal.aborted) say("Stopped");
    else say(error.message, "error");
  }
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
  byId("account").hidden = false;
}

function engineLine({ component, backend, precision, outcome, reason = "" }) {
  const state = element("b", {}, lastWord(outcome));
  state.dataset.state = state.textContent;
  return element("li", {}, `${component}: `, state, ` (${backend}, ${precision})`, element("small", {}, reason));
}
