import { Result } from "./drawing.js";
import { form } from "./form.js";
import { Grid } from "./grid.js";
import { all, AWAY, byId, element } from "./shared.js";

const POLL_MS = 2000;
const PATIENCE_MS = 5000;

const fields = form.elements;
let models = [];
let wake = () => {};
const grid = new Grid(() => wake());
const result = new Result();

function showDefaults() {
  const defaults = models.find((model) => model.name === fields.model.value)?.defaults ?? {};
  for (const name of ["width", "height", "steps", "negativePrompt"]) fields[name].placeholder = defaults[name] ?? "";
}

async function refresh() {
  const methods = ["GetServerInfo", "ListModels", "ListEngines"];
  const replies = await Promise.all(methods.map((method) => all(method, {}, PATIENCE_MS)));
  const [info, listed, { engines = [] }] = replies.flat();
  byId("replica").textContent = `${info.replica} · ${info.hardware.name} · ${info.backend}, ${info.precision}`;
  byId("trouble").textContent = (listed.failures ?? []).map((each) => each.error).join("\n");
  for (const note of [byId("status"), byId("grid-note")]) if (note.textContent === AWAY) note.textContent = "";
  models = listed.models ?? [];
  const names = [...new Set([...models.map((model) => model.name), ...(listed.checkpoints ?? [])])];
  if (`${names}` !== `${[...fields.model.options].map((option) => option.value)}`) {
    const chosen = fields.model.value;
    fields.model.replaceChildren(...names.map((name) => element("option", { selected: name === chosen }, name)));
  }
  showDefaults();
  grid.update(models, engines, { width: +fields.width.value, height: +fields.height.value });
}

function fail(error) {
  byId("trouble").textContent = error.message;
  grid.markStale();
}

form.onchange = byId("token").onchange = () => wake();
form.onsubmit = async (event) => {
  event.preventDefault();
  const stop = new AbortController();
  byId("stop").onclick = () => stop.abort();
  [byId("generate").disabled, byId("stop").disabled] = [true, false];
  await result.draw(stop.signal);
  [byId("generate").disabled, byId("stop").disabled] = [false, true];
  if (document.activeElement === document.body) byId("generate").focus({ preventScroll: true });
  wake();
};

for (;;) {
  const woken = new Promise((resolve) => (wake = resolve));
  if (!document.hidden) await refresh().catch(fail);
  setTimeout(wake, POLL_MS);
  await woken;
}
