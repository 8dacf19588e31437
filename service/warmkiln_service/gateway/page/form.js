import { byId, element, Failure } from "./shared.js";

const LARGEST_SEED = 2n ** 64n - 1n;

export const form = byId("order");
const note = element("span", { id: "field-error", className: "error wide", role: "alert" });

/** The form as a GenerateRequest. */
export function request() {
  const given = [...new FormData(form)].map(([name, value]) => [name, name === "seed" ? value.trim() : value]);
  const fields = Object.fromEntries(given.filter(([, value]) => value !== ""));
  if (fields.seed && !(/^[0-9]+$/.test(fields.seed) && BigInt(fields.seed) <= LARGEST_SEED)) {
    throw new Failure({ message: `seed must be a whole number up to ${LARGEST_SEED}, or empty.`, field: "seed" });
  }
  return fields;
}

/** Shows a failure beside its field, in view. False if it has none here. */
export function mark({ field, message }) {
  const control = form.elements.namedItem(field.replace(/_(.)/g, (_, letter) => letter.toUpperCase()));
  if (!control) return false;
  const label = control.closest("label");
  const name = label.firstChild.textContent.trim();
  note.textContent = message.startsWith(`${field} `) ? name + message.slice(field.length) : message;
  const row = [...form.children].filter((each) => each.offsetTop === label.offsetTop);
  row.at(-1).after(note);
  control.setAttribute("aria-invalid", "true");
  control.setAttribute("aria-describedby", note.id);
  control.focus({ preventScroll: true });
  note.scrollIntoView({ block: "center" });
  return true;
}

export function unmark() {
  note.remove();
  for (const control of form.elements) {
    control.removeAttribute("aria-invalid");
    control.removeAttribute("aria-describedby");
  }
}
