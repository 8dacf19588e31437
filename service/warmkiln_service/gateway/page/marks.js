import { byId, element } from "./shared.js";

const form = byId("order");
const note = element("span", { id: "field-error", className: "error wide", role: "alert" });

/** The visible field for a path such as loras[0].name, or for the nearest above it. */
function fieldFor(path) {
  const name = path.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
  const usable = [...form.elements].filter((each) => each.name && each.checkVisibility());
  for (let start = name; start; start = start.replace(/\.?\w+$|\[\w*\]$|.$/, "")) {
    const isIn = (each) => each.name.startsWith(`${start}.`) || each.name.startsWith(`${start}[`);
    const found = usable.find((each) => each.name === start) ?? usable.find(isIn);
    if (found) return found;
  }
}

/** Shows a failure beside its field, in view. False if it has none here. */
export function mark({ field = "", message }, ...more) {
  const control = fieldFor(field);
  if (!control) return false;
  const label = control.closest("label");
  const name = label.firstChild.textContent.trim();
  note.replaceChildren(message.startsWith(`${field} `) ? name + message.slice(field.length) : message, ...more);
  const bottom = (each) => each.getBoundingClientRect().bottom;
  const isBeside = (each) => Math.abs(bottom(each) - bottom(label)) < 8;
  const row = [...label.parentElement.children].filter((each) => each.matches("label") && isBeside(each));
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
