import { byId, element } from "./shared.js";

const fields = byId("order").elements;

/** Leaves a list alone while it is the same, as it may be open. */
export function setOptions(select, names, blank) {
  const values = blank ? ["", ...names] : names;
  if (JSON.stringify(values) === JSON.stringify([...select.options].map((option) => option.value))) return;
  const chosen = select.value;
  const options = values.map((value) => element("option", { value, selected: value === chosen }, value || blank));
  select.replaceChildren(...options);
}

/** Shows only what the model takes. What is hidden is disabled too, and so is not sent. */
export function showOffers({ models = [], checkpoints = [], loras = [], upscalers = [] }, hasAStart) {
  setOptions(fields.model, [...new Set([...models.map((each) => each.name), ...checkpoints])]);
  const model = models.find((each) => each.name === fields.model.value);
  const { tasks = [], schedulers = [], controlnets = [], controlModes = {}, defaults = {} } = model ?? {};
  byId("closed").hidden = Boolean(model) || !fields.model.value;
  for (const name of ["width", "height", "steps", "negativePrompt", "guidanceScale"]) {
    fields[name].placeholder = defaults[name] ?? "";
  }
  setOptions(fields.scheduler, schedulers.filter((name) => name !== "default"), "the model's");
  setOptions(byId("add-lora"), loras, "choose one");
  setOptions(fields["controls[0].name"], controlnets, "none");
  const control = fields["controls[0].name"].value;
  const modes = controlModes[control]?.names ?? [];
  setOptions(fields["controls[0].mode"], modes, "choose one");
  setOptions(fields["hires.upscaler"], upscalers, "Lanczos");
  setOptions(fields["upscale.name"], upscalers, "none");
  const offered = {
    negative: !model || model.takesNegativePrompt,
    guidance: !model || model.takesGuidance,
    samplers: schedulers.length > 1,
    start: tasks.includes("image") || tasks.includes("inpaint"),
    "start mask": hasAStart && tasks.includes("inpaint"),
    "start strength": hasAStart,
    references: model?.maxReferenceImages,
    loras: model?.takesLoras && loras.length,
    controlnets: controlnets.length,
    control,
    modes: modes.length,
    hires: model?.takesHires,
    "hires upscaler": fields["hires.scale"].value && upscalers.length,
    upscalers: upscalers.length,
    upscaler: fields["upscale.name"].value,
  };
  if (hasAStart && offered.start) fields.width.placeholder = fields.height.placeholder = "the picture's";
  for (const each of document.querySelectorAll("[data-needs]")) {
    each.hidden = !offered[each.dataset.needs];
    (each.control ?? each).disabled = each.hidden;
  }
}
