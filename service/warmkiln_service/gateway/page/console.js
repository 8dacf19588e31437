import { draw } from "./drawing.js";
import { Grid } from "./grid.js";
import { all, byId, element } from "./shared.js";

const POLL_MS = 2000;

const form = byId("order");
const fields = form.elements;
let models = [];
let wake = () => {};
const grid = new Grid(() => wake());

function showDefaults() {
  const defaults = models.find((model) => model.name === fields.model.value)?.defaults ?? {};
  for (const name of ["width", "height", "steps", "negativePrompt"]) fields[name].placeholder = defaults[name] ?? "";
}

async function refresh() {
  const replies = await Promise.all(["GetServerInfo", "ListModels", "ListEngines"].map((method) => all(method)));
  const [info, listed, { engines = [] }] = replies.flat();
  byId("replica").textContent = `${info.replica} · ${info.hardware.name} · ${info.backend}, ${info.precision}`;
  byId("trouble").textContent = (listed.failures ?? []).map((each) => each.error).join("\n");
  models = listed.models ?? [];
  const names = [...new Set([...models.map((model) => model.name), ...(listed.checkpoints ?? [])])];
  if (`${names}` !== `${[...fields.model.options].map((option) => option.value)}`) {
    const chosen = fields.model.value;
    fields.model.replaceChildren(...names.map((name) => element("option", { selected: name === chosen }, name)));
  }
  showDefaults();
  await grid.update(models, engines, { width: +fields.width.value, height: +fields.height.value });
}

form.onchange = byId("token").onchange = () => wake();
form.onsubmit = async (event) => {
  event.preventDefault();
  const stop = new AbortController();
  byId("stop").onclick = () => stop.abort();
  [byId("generate").disabled, byId("stop").disabled] = [true, false];
  await draw(Object.fromEntries([...new FormData(form)].filter(([, value]) => value !== "")), stop.signal);
  [byId("generate").disabled, byId("stop").disabled] = [false, true];
  wake();
};

for (;;) {
  const woken = new Promise((resolve) => (wake = resolve));
  if (!document.hidden) await refresh().catch((error) => (byId("trouble").textContent = error.message));
  setTimeout(wake, POLL_MS);
  await woken;
}
