// The changes to the job's keys, each with its old and its new value.

import { h } from "./dom.js";
import { number } from "./format.js";
import { head } from "./parts.js";

export function changes({ settings }) {
  if (!settings.changes.length) return [];
  const change = ({ key, old, new: now, round, by }) =>
    h("li", h("div", h("span.id", `${key}: ${old ?? "unset"} → ${now ?? "unset"}`), h("p.note", `By ${by}, after round ${number(round)}`)));
  return [head("Changes to the job", h("span.note", "newest first")), h("ul.files", [...settings.changes].reverse().map(change))];
}
