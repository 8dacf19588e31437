import { Result } from "./drawing.js";
import { Order } from "./form.js";
import { Grid } from "./grid.js";
import { all, AWAY, byId } from "./shared.js";

const POLL_MS = 2000;
const PATIENCE_MS = 5000;

let wake = () => {};
const order = new Order();
const grid = new Grid(() => wake());
const result = new Result(order);

async function refresh() {
  const methods = ["GetServerInfo", "ListModels", "ListEngines"];
  const replies = await Promise.all(methods.map((method) => all(method, {}, AbortSignal.timeout(PATIENCE_MS))));
  const [info, listed, { engines = [] }] = replies.flat();
  byId("replica").textContent = `${info.replica} · ${info.hardware.name} · ${info.backend}, ${info.precision}`;
  byId("trouble").textContent = (listed.failures ?? []).map((each) => each.error).join("\n");
  if (byId("grid-note").textContent === AWAY) byId("grid-note").textContent = "";
  byId("no-model").hidden = Boolean(listed.models ?? listed.checkpoints ?? listed.failures);
  order.update(listed, info.limits);
  const typed = { width: +order.fields.width.value, height: +order.fields.height.value };
  grid.update(listed.models ?? [], engines, typed);
}

function fail(error) {
  byId("trouble").textContent = error.message;
  grid.markStale();
}

/** One request at a time, which Stop ends. */
async function send(work) {
  if (byId("generate").disabled) return;
  const stop = new AbortController();
  byId("stop").onclick = () => stop.abort();
  [byId("generate").disabled, byId("stop").disabled] = [true, false];
  await work(stop.signal);
  [byId("generate").disabled, byId("stop").disabled] = [false, true];
  if (document.activeElement === document.body) byId("generate").focus({ preventScroll: true });
  wake();
}

order.form.onchange = () => wake();
order.form.onsubmit = (event) => {
  event.preventDefault();
  send((signal) => result.draw(signal));
};
byId("upscale").onclick = () => send((signal) => result.upscale(result.blob, signal));
byId("upscale-file").onchange = ({ target }) => {
  const [file] = target.files;
  target.value = "";
  if (file) send((signal) => result.upscale(file, signal));
};
// Another token may be another caller's, who must see nothing of the last one's.
byId("token").oninput = () => {
  byId("stop").click();
  byId("trouble").textContent = "";
  byId("no-model").hidden = true;
  for (const each of [order, result, grid]) each.forget();
  wake();
};

for (;;) {
  const woken = new Promise((resolve) => (wake = resolve));
  if (!document.hidden) await refresh().catch(fail);
  setTimeout(wake, POLL_MS);
  await woken;
}
