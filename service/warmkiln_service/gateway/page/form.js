import { unmark } from "./marks.js";
import { showLists, showOffers } from "./offers.js";
import { base64Of, Mask, Pictures } from "./pictures.js";
import { byId, element, Failure } from "./shared.js";

const LARGEST_SEED = 2n ** 64n - 1n;

/** The form. A field's name is its path in a GenerateRequest. */
export class Order {
  form = byId("order");
  fields = this.form.elements;
  start = new Pictures(this.fields.initImage, byId("start"), () => this.#onStart());
  references = new Pictures(this.fields.referenceImages, byId("references"), () => this.#onChange());
  #last = new Pictures(this.fields.lastImage, byId("last"), () => this.#onChange());
  #control = new Pictures(this.fields["controls[0].image"], byId("control"), () => this.#onChange());
  #mask = new Mask(byId("brush"), () => this.#onChange());
  #loras = [];
  #listed = {};
  #limits = null; // until the server has answered this token

  constructor() {
    this.form.addEventListener("input", () => this.#onChange());
    byId("clear-mask").onclick = () => this.#layMask();
    byId("add-lora").onchange = ({ target }) => {
      const isNew = target.value && !this.#loras.some((each) => each.name === target.value);
      if (isNew) this.#setLoras([...this.#loras, { name: target.value, scale: "" }]);
      target.value = "";
    };
  }

  update(listed, limits) {
    [this.#listed, this.#limits] = [listed, limits];
    showLists(listed);
    this.#show();
  }

  /** What was typed before the server took any token stays, as it is nobody's yet. */
  forget() {
    unmark();
    if (!this.#limits) return;
    [this.#listed, this.#limits] = [{}, null];
    showLists({});
    this.form.reset();
    for (const each of Object.values(this.#pictures)) each.set([]);
    this.#mask.lay(null);
    this.#setLoras([]);
  }

  /** As a GenerateRequest. */
  async request() {
    const request = {};
    for (const [name, value] of new FormData(this.form)) {
      const text = name === "seed" ? value.trim() : value;
      if (typeof text === "string" && text !== "") put(request, name, text);
    }
    if (request.seed && !(/^[0-9]+$/.test(request.seed) && BigInt(request.seed) <= LARGEST_SEED)) {
      throw new Failure({ message: `seed must be a whole number up to ${LARGEST_SEED}, or empty.`, field: "seed" });
    }
    if (request.controls && !this.#control.blobs.length) {
      throw new Failure({ message: "Choose a picture for the control.", field: "controls[0].image" });
    }
    for (const [name, pictures] of Object.entries(this.#pictures)) {
      if (this.fields[name].matches(":disabled") || !pictures.blobs.length) continue;
      const files = await Promise.all(pictures.blobs.map(base64Of));
      put(request, name, this.fields[name].multiple ? files : files[0]);
    }
    if (request.initImage && this.#mask.strokes.length && !this.#mask.canvas.hidden) {
      request.maskImage = this.#mask.base64();
    }
    return request;
  }

  /** As an UpscaleRequest. With no upscaler chosen, it has the first. */
  async upscaling(blob) {
    const { "upscale.name": name, "upscale.scale": scale, missPolicy } = this.fields;
    return {
      name: name.value || this.#listed.upscalers[0],
      scale: (name.value && scale.value) || undefined,
      missPolicy: missPolicy.value,
      image: await base64Of(blob),
    };
  }

  /** All that has been set, for `restore`. */
  settings() {
    const typed = [...this.fields].filter((each) => each.name && each.type !== "file");
    return {
      values: typed.map(({ name, value }) => [name, value]),
      blobs: Object.values(this.#pictures).map((each) => each.blobs),
      strokes: this.#mask.strokes,
      loras: structuredClone(this.#loras),
    };
  }

  async restore({ values, blobs, strokes, loras }) {
    Object.values(this.#pictures).forEach((each, at) => each.set(blobs[at]));
    this.#setLoras(structuredClone(loras));
    // In the form's order, as a choice decides what later lists offer.
    for (const [name, value] of values) {
      this.fields[name].value = value;
      this.#show();
    }
    await this.#layMask(strokes);
  }

  get #pictures() {
    return {
      initImage: this.start,
      lastImage: this.#last,
      referenceImages: this.references,
      "controls[0].image": this.#control,
    };
  }

  #show() {
    showOffers(this.#listed, this.start.blobs.length > 0);
  }

  #onChange() {
    unmark();
    this.#show();
  }

  async #layMask(strokes) {
    await this.#mask.lay(this.start.image, strokes);
    this.#onChange();
  }

  /** The result gets the picture's size or, if that is more than the server draws, its proportions. */
  async #onStart() {
    await this.#layMask();
    const { naturalWidth: width = 0, naturalHeight: height = 0 } = this.start.image ?? {};
    const model = this.#listed.models?.find((each) => each.name === this.fields.model.value);
    if (!width || !model || model.minFrames) return; // a video takes only its proportions
    const fits = width * height <= this.#limits.max_pixels && Math.max(width, height) <= this.#limits.max_side;
    const shrink = Math.sqrt((model.defaults.width * model.defaults.height) / (width * height));
    const side = (own) => Math.max(1, Math.round((own * shrink) / model.sizeMultiple)) * model.sizeMultiple;
    this.fields.width.value = fits ? "" : side(width);
    this.fields.height.value = fits ? "" : side(height);
  }

  #setLoras(loras) {
    this.#loras = loras;
    byId("loras").replaceChildren(...loras.map((each, at) => this.#loraRow(each, at)));
    this.#onChange();
  }

  #loraRow(lora, at) {
    const scale = element("input", { name: `loras[${at}].scale`, type: "number", step: "any", placeholder: 1 });
    Object.assign(scale, { value: lora.scale, oninput: () => (lora.scale = scale.value) });
    const remove = () => this.#setLoras(this.#loras.toSpliced(at, 1));
    return element(
      "li",
      {},
      element("input", { name: `loras[${at}].name`, type: "hidden", value: lora.name }),
      element("label", {}, element("span", {}, lora.name), scale),
      element("button", { type: "button", ariaLabel: `Remove ${lora.name}`, onclick: remove }, "×"),
    );
  }
}

/** Sets a path such as controls[0].scale. */
function put(request, path, value) {
  const steps = path.match(/\w+/g);
  let inner = request;
  for (const [at, step] of steps.slice(0, -1).entries()) inner = inner[step] ??= isNaN(steps[at + 1]) ? {} : [];
  inner[steps.at(-1)] = value;
}
