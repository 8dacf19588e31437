import type { DescField, DescMessage } from "@bufbuild/protobuf";

import { WarmkilnError } from "./errors.js";

/** protobuf drops a key that it does not know, and plain JavaScript has no types to catch one. */
export function checkFields(schema: DescMessage, given: unknown, path = ""): void {
  if (typeof given !== "object" || given === null || Array.isArray(given)) {
    throw invalid(path.slice(0, -1), `must be an object with the fields of ${schema.name}, or be left out`);
  }
  const names = schema.fields.map((field) => field.localName);
  checkKeys(given, [...names, "$typeName", "$unknown"], path);
  for (const field of schema.fields) {
    const value = (given as Record<string, unknown>)[field.localName];
    if (value !== undefined && value !== null) checkValue(field, value, path + field.localName);
  }
}

export function checkKeys(given: object, known: string[], path = ""): void {
  const plain = (name: string) => name.replaceAll("_", "").toLowerCase();
  for (const key of Object.keys(given).filter((each) => !known.includes(each))) {
    const meant = known.find((name) => plain(name) === plain(key));
    const listed = known.filter((name) => !name.startsWith("$")).join(", ");
    throw invalid(path + key, `is unknown: ${meant ? `write ${meant}` : `use one of ${listed}`}`);
  }
}

function checkValue(field: DescField, value: unknown, path: string): void {
  if (field.fieldKind === "message") checkFields(field.message, value, `${path}.`);
  if (field.fieldKind !== "list") return;
  if (!Array.isArray(value)) throw invalid(path, "must be an array");
  if (field.listKind === "message") value.forEach((each, at) => checkFields(field.message, each, `${path}[${at}].`));
}

export function invalid(field: string, problem: string): WarmkilnError {
  return new WarmkilnError("INVALID_ARGUMENT", `${field} ${problem}`, { field });
}
