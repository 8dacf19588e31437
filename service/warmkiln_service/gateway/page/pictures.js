import { element } from "./shared.js";

const LONGEST_MASK_SIDE = 1024;

export function base64Of(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",").at(-1));
    reader.onerror = () => reject(new Error(`${blob.name} has changed or gone: choose it again.`));
    reader.readAsDataURL(blob);
  });
}

/** The pictures of one file field, each with a button that removes it. */
export class Pictures {
  blobs = [];
  #input;
  #list;
  #onChange;

  constructor(input, list, onChange) {
    [this.#input, this.#list, this.#onChange] = [input, list, onChange];
    input.addEventListener("change", () => {
      this.add(...input.files);
      input.value = ""; // so that the same file can be chosen again
    });
  }

  /** The first one's element. */
  get image() {
    return this.#list.querySelector("img");
  }

  add(...blobs) {
    if (blobs.length) this.set(this.#input.multiple ? [...this.blobs, ...blobs] : blobs);
    this.#onChange(this);
  }

  set(blobs) {
    for (const each of this.#list.querySelectorAll("img")) URL.revokeObjectURL(each.src);
    this.blobs = blobs;
    this.#list.replaceChildren(...blobs.map((blob, at) => this.#item(blob, at)));
  }

  #item(blob, at) {
    const name = blob.name ?? "a result";
    const remove = () => {
      this.set(this.blobs.toSpliced(at, 1));
      this.#input.focus({ preventScroll: true });
      this.#onChange(this);
    };
    return element(
      "li",
      {},
      element("img", { src: URL.createObjectURL(blob), alt: name }),
      element("button", { type: "button", ariaLabel: `Remove ${name}`, onclick: remove }, "×"),
    );
  }
}

/** Strokes over a picture. Their points and widths are shares of its size. */
export class Mask {
  strokes = [];
  canvas = element("canvas", { id: "mask", ariaLabel: "The mask" });

  constructor(brush, onChange) {
    const canvas = this.canvas;
    const extend = ({ clientX, clientY }) => {
      const { x, y, width, height } = canvas.getBoundingClientRect();
      this.strokes.at(-1).points.push([(clientX - x) / width, (clientY - y) / height]);
      this.#paint(canvas, "#f05a14", this.strokes.slice(-1));
    };
    canvas.dataset.needs = "start mask";
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.strokes = [...this.strokes, { width: brush.value / 100, points: [] }];
      extend(event);
      onChange();
    };
    canvas.onpointermove = (event) => canvas.hasPointerCapture(event.pointerId) && extend(event);
  }

  /** A picture that the browser cannot show gets none. */
  async lay(image, strokes = []) {
    this.strokes = strokes;
    const isShown = await image?.decode().then(() => image.isConnected, () => false);
    if (!isShown) return;
    const shrink = Math.min(1, LONGEST_MASK_SIDE / Math.max(image.naturalWidth, image.naturalHeight));
    this.canvas.width = Math.ceil(image.naturalWidth * shrink);
    this.canvas.height = Math.ceil(image.naturalHeight * shrink);
    this.#paint(this.canvas, "#f05a14", strokes);
    image.after(this.canvas);
  }

  /** White on black. */
  base64() {
    const flat = element("canvas", { width: this.canvas.width, height: this.canvas.height });
    flat.getContext("2d").fillRect(0, 0, flat.width, flat.height);
    this.#paint(flat, "white", this.strokes);
    return flat.toDataURL().split(",").at(-1);
  }

  #paint(canvas, colour, strokes) {
    const pen = Object.assign(canvas.getContext("2d"), { strokeStyle: colour, lineCap: "round", lineJoin: "round" });
    for (const { width, points } of strokes) {
      pen.lineWidth = width * canvas.width;
      pen.beginPath();
      // A line of no length would not be drawn.
      pen.moveTo(points[0][0] * canvas.width - 0.01, points[0][1] * canvas.height);
      for (const [x, y] of points) pen.lineTo(x * canvas.width, y * canvas.height);
      pen.stroke();
    }
  }
}
