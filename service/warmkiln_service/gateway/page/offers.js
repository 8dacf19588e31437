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

/** These may have 10,000 names, and change only when the server answers. */
export function showLists({ models = [], checkpoints = [], loras = [], upscalers = [] }) {
  setOptions(fields.model, [...new Set([...models.map((each) => each.name), ...checkpoints])]);
  setOptions(byId("add-lora"), loras, "choose one");
  setOptions(fields["hires.upscaler"], upscalers, "Lanczos");
  setOptions(fields["upscale.name"], upscalers, "none");
}

/** Shows only what the model takes. What is hidden is disabled too, and so is not sent. */
export function showOffers({ models = [], loras = [], upscalers = [] }, hasAStart) {
  const model = models.find((each) => each.name === fields.model.value);
  const { tasks = [], schedulers = [], controlnets = [], controlModes = {}, defaults = {} } = model ?? {};
  byId("closed").hidden = Boolean(model) || !fields.model.value;
  for (const name of ["width", "height", "frames", "fps", "steps", "negativePrompt", "guidanceScale"]) {
    fields[name].placeholder = defaults[name] ?? "";
  }
  setOptions(fields.scheduler, schedulers.filter((name) => name !== "default"), "the model's");
  setOptions(fields["controls[0].name"], controlnets, "none");
  const control = fields["controls[0].name"].value;
  const modes = controlModes[control]?.names ?? [];
  setOptions(fields["controls[0].mode"], modes, "choose one");
  const video = Boolean(model?.minFrames);
  Object.assign(fields.frames, { min: model?.minFrames ?? 1, step: model?.frameStep ?? 1 });
  fields.guidanceScale2.placeholder = fields.guidanceScale.value || (defaults.guidanceScale2 ?? defaults.guidanceScale ?? "");
  byId("start-name").textContent = video ? "First frame" : "Start from a picture";
  const can = (...names) => names.some((name) => tasks.includes(name));
  const offered = {
    video,
    experts: model?.hasExperts && model.takesGuidance,
    negative: !model || model.takesNegativePrompt,
    guidance: !model || model.takesGuidance,
    samplers: schedulers.length > 1,
    start: can("image", "inpaint", "video_from_first", "video_from_both"),
    "last frame": can("video_from_last", "video_from_both"),
    "start mask": hasAStart && can("inpaint"),
    "start strength": hasAStart && !video,
    references: model?.maxReferenceImages,
    loras: model?.takesLoras && loras.length,
    controlnets: controlnets.length,
    control,
    modes: modes.length,
    hires: model?.takesHires,
    "hires upscaler": fields["hires.scale"].value && upscalers.length,
    upscalers: upscalers.length && !video,
    upscaler: fields["upscale.name"].value,
  };
  if (hasAStart && offered.start) {
    fields.width.placeholder = fields.height.placeholder = video ? "in proportion" : "the picture's";
  }
  for (const each of document.querySelectorAll("[data-needs]")) {
    each.hidden = !offered[each.dataset.needs];
    (each.control ?? each).disabled = each.hidden;
  }
}
