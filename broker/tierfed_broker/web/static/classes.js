// The newest model's recall and precision for each class or label, with its confusion matrix where that fits.

import { h } from "./dom.js";
import { number, percent, short } from "./format.js";
import { head, tierName } from "./parts.js";

const MOST_COLUMNS = 12;

export function classes(view) {
  const name = view.tier_order.find((tier) => view.tiers[tier].score.recall?.length === view.classes.length);
  if (!name) return [];
  const { confusion, label_confusion, recall, precision, balanced_accuracy, f1, auc, baseline } = view.tiers[name].score;
  const counts = label_confusion ? byLabel(label_confusion) : byClass(confusion, view.classes);
  const heading = (title) => h("th.number", { scope: "col" }, title);
  const row = (label, at) =>
    h("tr", { "data-key": at },
      h("th", { scope: "row" }, h("bdi", label)),
      h("td.number", number(counts.samples(at).reduce((sum, count) => sum + count))),
      h("td.number", percent(recall[at], 1)),
      h("td.number", percent(precision[at], 1)),
      counts.cells(at));
  const means = `Balanced accuracy ${percent(balanced_accuracy, 1)}, F1 ${percent(f1, 1)}, AUC ${short(auc)}.`;
  const kind = counts.kind.toLowerCase();
  return [
    head(`By ${kind}`, tierName(view, name)),
    h("p.note", `${means} ${counts.trivial} would have an accuracy of ${percent(baseline, 1)}.`),
    h("div.scrolls", { tabindex: "0", role: "group", "aria-label": `Each ${kind}'s figures` },
      h("table",
        h("thead", h("tr", h("th", { scope: "col" }, counts.kind), ["Samples", "Recall", "Precision", ...counts.headings].map(heading))),
        h("tbody", view.classes.map(row)))),
  ];
}

function byClass(confusion, names) {
  const columns = names.length <= MOST_COLUMNS ? names : [];
  return {
    kind: "Class",
    trivial: "Always answering the commonest class",
    headings: columns.map((label) => `As ${label}`),
    samples: (at) => confusion[at],
    cells: (at) => columns.map((_, answer) => h(answer === at ? "td.number.right" : "td.number", number(confusion[at][answer]))),
  };
}

function byLabel(matrices) {
  return {
    kind: "Label",
    trivial: "Always giving the commonest answer",
    headings: ["Missed", "False alarms"],
    samples: (at) => matrices[at][1],
    cells(at) {
      const [[, falseAlarms], [missed]] = matrices[at];
      return [missed, falseAlarms].map((count) => h("td.number", number(count)));
    },
  };
}
