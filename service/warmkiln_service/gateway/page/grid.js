import { all, byId, call, element, Failure, lastWord } from "./shared.js";

const MOST_COLUMNS = 12;
const RESURVEY_MS = 30_000; // other replicas publish too
const PATIENCE_MS = 30_000;
const HANG_UP_MS = 1000; // for the shape's other engines to be looked up
const SLOW = ["queued", "waiting", "building"];
const UNDER_WAY = ["fetching", ...SLOW, "checking"];

const nameOf = ({ width, height, batchSize }) => `${width}×${height}${batchSize > 1 ? `, batch ${batchSize}` : ""}`;

/** Each cell is a dry run of Compile, which is asked again only when something may have changed. */
export class Grid {
  #parts = new Map(); // rows and cells by name. One that stays is never redrawn, so it keeps the focus.
  #requests = new Map();
  #starting = new Set();
  #unfinished = new Set(); // cells whose Compile was hung up on, perhaps before it came to every engine
  #ofTheFleet = [];
  #surveyed = { summary: "", at: 0 };
  #isSurveying = false;
  #isPressed = false;

  constructor(onChange) {
    this.onChange = onChange;
    // A new column would move the cell from under a click.
    byId("grid").addEventListener("pointerdown", () => (this.#isPressed = true));
    for (const name of ["pointerup", "pointercancel", "pointerleave"]) {
      byId("grid").addEventListener(name, () => (this.#isPressed = false));
    }
  }

  markStale() {
    byId("stale").hidden = !this.#requests.size;
    this.#surveyed.at = 0;
  }

  forget() {
    for (const each of [this.#parts, this.#requests, this.#unfinished]) each.clear();
    this.#ofTheFleet = [];
    byId("grid").replaceChildren();
    byId("grid-note").textContent = "";
    this.markStale();
  }

  async update(models, engines, typed) {
    if (this.#isSurveying) return;
    this.#isSurveying = true;
    try {
      const isDue = Date.now() - this.#surveyed.at > RESURVEY_MS;
      if (isDue) {
        const [{ demanded = [], cached = [] }] = await all("ListShapes", {}, AbortSignal.timeout(PATIENCE_MS));
        this.#ofTheFleet = [...demanded, ...cached].map((kind) => kind.shape);
      }
      if (this.#isPressed) return;
      const usual = models.map((model) => model.defaults);
      const shapes = columns([typed, ...usual, ...engines.map((engine) => engine.shape), ...this.#ofTheFleet]);
      this.#lay(models.map((model) => model.name), shapes);
      const states = engines.map((each) => each.key + each.state);
      const summary = JSON.stringify([[...this.#parts.keys()], states]);
      if (summary === this.#surveyed.summary && !isDue) return;
      this.#surveyed = { summary, at: isDue ? Date.now() : this.#surveyed.at };
      for (const [button, request] of this.#requests) await this.#survey(button, request, engines);
      byId("stale").hidden = true;
    } catch (error) {
      if (!(error instanceof Failure)) throw error;
      this.markStale();
    } finally {
      this.#isSurveying = false;
    }
  }

  #lay(models, shapes) {
    const earlier = this.#parts;
    this.#parts = new Map();
    this.#requests.clear();
    const part = (name, make) => {
      const key = JSON.stringify(name);
      this.#parts.set(key, earlier.get(key) ?? make());
      return this.#parts.get(key);
    };
    const row = (name, first, cell) =>
      arranged(
        part(["row", name], () => element("tr")),
        [part(["first", name], first), ...shapes.map(cell)],
      );
    const head = (shape) => part([null, shape], () => element("th", { scope: "col" }, nameOf(shape)));
    const cell = (model, shape) => {
      const request = { model, shapes: [shape] };
      const made = part([model, shape], () => this.#cell(request));
      this.#requests.set(made.firstChild, request);
      return made;
    };
    const rows = models.map((model) =>
      row(model, () => element("th", { scope: "row" }, model), (shape) => cell(model, shape)),
    );
    arranged(byId("grid"), [row(null, () => element("td"), head), ...rows]);
  }

  #cell(request) {
    const button = element("button", { onclick: () => this.#compile(button, request) }, "…");
    button.dataset.cell = `${request.model} ${nameOf(request.shapes[0])}`;
    return element("td", {}, button);
  }

  async #survey(button, request, engines) {
    try {
      const replies = await all("Compile", { ...request, dryRun: true }, AbortSignal.timeout(PATIENCE_MS));
      const found = replies.flatMap((reply) => reply.progress ?? []);
      const notes = replies.flatMap((reply) => reply.warning ?? reply.progress?.error ?? []);
      mark(button, standing(found) ?? "eager", notes.join("\n"));
      if (button.dataset.state === "building" || !this.#unfinished.delete(button)) return;
      if (["missing", "cached"].includes(button.dataset.state)) this.#compile(button, request);
    } catch (error) {
      if (error.isAway) throw error;
      // Such as a token that may not compile. The list of engines needs no such right.
      const [{ model }, name] = [request, nameOf(request.shapes[0])];
      const known = engines.filter((each) => each.model === model && (each.anySize || nameOf(each.shape) === name));
      mark(button, standing(known) ?? "unknown", error.message);
    }
  }

  /** It hangs up once the builds are under way, as a browser has only six connections. They go on. */
  async #compile(button, request) {
    if (button.dataset.state === "building" || this.#starting.has(button)) return;
    byId("grid-note").textContent = "";
    mark(button, "building", "");
    this.#starting.add(button);
    this.#unfinished.delete(button);
    const hangUp = new AbortController();
    try {
      for await (const { progress } of call("Compile", request, hangUp.signal)) {
        if (progress && SLOW.includes(lastWord(progress.state))) setTimeout(() => hangUp.abort(), HANG_UP_MS);
      }
    } catch (error) {
      if (hangUp.signal.aborted) this.#unfinished.add(button);
      else byId("grid-note").textContent = error.message;
    }
    this.#starting.delete(button);
    this.#surveyed.at = 0;
    this.onChange();
  }
}

/** The first few that differ, by size. */
function columns(wanted) {
  const sizes = wanted
    .filter((each) => each?.width > 0 && each.height > 0)
    .map(({ width, height, batchSize = 1 }) => ({ width, height, batchSize }));
  return [...new Map(sizes.map((shape) => [nameOf(shape), shape])).values()]
    .slice(0, MOST_COLUMNS)
    .sort((a, b) => a.width * a.height - b.width * b.height || a.width - b.width || a.batchSize - b.batchSize);
}

/** Gives `parent` these children, and moves none that is in its place. */
function arranged(parent, children) {
  for (const each of [...parent.children]) if (!children.includes(each)) each.remove();
  for (const [at, each] of children.entries()) {
    if (parent.children[at] !== each) parent.insertBefore(each, parent.children[at] ?? null);
  }
  return parent;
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
