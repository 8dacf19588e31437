import { all, byId, element, lastWord } from "./shared.js";

const MOST_COLUMNS = 12;
const RESURVEY_MS = 30_000; // other replicas publish too
const UNDER_WAY = ["fetching", "queued", "waiting", "building", "checking"];

const nameOf = ({ width, height, batchSize }) => `${width}×${height}${batchSize > 1 ? `, batch ${batchSize}` : ""}`;

/** Each cell is a dry run of Compile, which is asked again only when something may have changed. */
export class Grid {
  #cells = new Map();
  #layout = "";
  #surveyed = { engines: "", at: 0 };

  constructor(onChange) {
    this.onChange = onChange;
  }

  async update(models, engines, typed) {
    const usual = models.map((model) => model.defaults);
    const wanted = [typed, ...usual, ...engines.map((engine) => engine.shape)]
      .filter((each) => each.width > 0 && each.height > 0)
      .map(({ width, height, batchSize = 1 }) => ({ width, height, batchSize }));
    const shapes = [...new Map(wanted.map((shape) => [nameOf(shape), shape])).values()]
      .slice(0, MOST_COLUMNS)
      .sort((a, b) => a.width * a.height - b.width * b.height || a.width - b.width || a.batchSize - b.batchSize);
    this.#lay(models.map((model) => model.name), shapes);

    const summary = JSON.stringify([this.#layout, byId("token").value, engines.map((each) => each.key + each.state)]);
    if (summary === this.#surveyed.engines && Date.now() - this.#surveyed.at < RESURVEY_MS) return;
    for (const [button, request] of this.#cells) await this.#survey(button, request, engines);
    this.#surveyed = { engines: summary, at: Date.now() };
  }

  #lay(models, shapes) {
    const layout = JSON.stringify([models, shapes]);
    if (layout === this.#layout) return;
    this.#layout = layout;
    this.#cells.clear();
    const heads = shapes.map((shape) => element("th", { scope: "col" }, nameOf(shape)));
    const rows = models.map((model) =>
      element("tr", {}, element("th", { scope: "row" }, model), ...shapes.map((shape) => this.#cell(model, shape))),
    );
    byId("grid").replaceChildren(element("tr", {}, element("td", {}), ...heads), ...rows);
  }

  #cell(model, shape) {
    const request = { model, shapes: [shape] };
    const button = element("button", { onclick: () => this.#compile(button, request) }, "…");
    button.dataset.cell = `${model} ${nameOf(shape)}`;
    this.#cells.set(button, request);
    return element("td", {}, button);
  }

  async #survey(button, request, engines) {
    try {
      const replies = await all("Compile", { ...request, dryRun: true });
      const found = replies.flatMap((reply) => reply.progress ?? []);
      const notes = replies.flatMap((reply) => reply.warning ?? reply.progress?.error ?? []);
      mark(button, standing(found) ?? "eager", notes.join("\n"));
    } catch (error) {
      // Such as a token that may not compile. The list of engines needs no such right.
      const [{ model }, name] = [request, nameOf(request.shapes[0])];
      const known = engines.filter((each) => each.model === model && nameOf(each.shape) === name);
      mark(button, standing(known) ?? "unknown", error.message);
    }
  }

  async #compile(button, request) {
    byId("grid-note").textContent = "";
    mark(button, "building", "");
    try {
      await all("Compile", request);
    } catch (error) {
      byId("grid-note").textContent = error.message;
    }
    this.#surveyed.at = 0;
    this.onChange();
  }
}

/** A shape is as ready as its least ready engine. */
function standing(engines) {
  const states = engines.map((each) => lastWord(each.state)).map((s) => (UNDER_WAY.includes(s) ? "building" : s));
  return ["failed", "building", "missing", "cached", "loaded"].find((state) => states.includes(state));
}

function mark(button, state, title) {
  button.dataset.state = state;
  Object.assign(button, { textContent: state, title, ariaLabel: `${button.dataset.cell}: ${state}` });
}
