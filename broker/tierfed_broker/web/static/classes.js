// The newest model's recall and precision for each class, with its confusion matrix where that fits.

import { h } from "./dom.js";
import { number, percent, short } from "./format.js";
import { head, tierName } from "./parts.js";

const MOST_COLUMNS = 12;

export function classes(view) {
  const name = view.tier_order.find((tier) => view.tiers[tier].score.confusion?.length === view.classes.length);
  if (!name) return [];
  const { confusion, recall, precision, balanced_accuracy, f1, auc, baseline } = view.tiers[name].score;
  const columns = view.classes.length <= MOST_COLUMNS ? view.classes : [];
  const heading = (title) => h("th.number", { scope: "col" }, title);
  const row = (label, at) =>
    h("tr", { "data-key": at },
      h("th", { scope: "row" }, h("bdi", label)),
      h("td.number", number(confusion[at].reduce((sum, count) => sum + count))),
      h("td.number", percent(recall[at], 1)),
      h("td.number", percent(precision[at], 1)),
      columns.map((_, answer) => h(answer === at ? "td.number.right" : "td.number", number(confusion[at][answer]))));
  const means = `Balanced accuracy ${percent(balanced_accuracy, 1)}, F1 ${percent(f1, 1)}, AUC ${short(auc)}.`;
  return [
    head("By class", tierName(view, name)),
    h("p.note", `${means} Always answering the commonest class would have an accuracy of ${percent(baseline, 1)}.`),
    h("div.scrolls", { tabindex: "0", role: "group", "aria-label": "Each class's figures" },
      h("table",
        h("thead", h("tr", h("th", { scope: "col" }, "Class"), ["Samples", "Recall", "Precision", ...columns.map((label) => `As ${label}`)].map(heading))),
        h("tbody", view.classes.map(row)))),
  ];
}
