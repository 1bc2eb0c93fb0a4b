// Scores by tier as the job goes on. The pointer or the arrow keys pick a round to read.

import { $, draw, h } from "./dom.js";
import { bytes, capital, count, duration, number, percent, short } from "./format.js";
import { button, empty, head, hue, tierName } from "./parts.js";

const HEIGHT = 250;
const EDGE = { left: 52, right: 14, top: 10, bottom: 26 };
const DASHES = ["", "7 3", "2 3"];
const VALUE = 3;
const FIGURES = {
  metric: { name: "", show: (value) => percent(value, 1), tick: (value) => `${+(100 * value).toFixed(2)}%` },
  accuracy: { name: "Accuracy", show: (value) => percent(value, 1), tick: (value) => `${+(100 * value).toFixed(2)}%` },
  rmse: { name: "RMSE", show: short, tick: short },
  loss: { name: "Loss", show: short, tick: short },
};
// In the order of a point's first entries.
const AXES = [
  { name: "Rounds", tick: number, unit: () => 1, least: 1 },
  { name: "Time", tick: duration, unit: (most) => [86400, 3600, 60].find((size) => most >= 4 * size) ?? 1, least: 0 },
  { name: "Traffic", tick: bytes, unit: () => 1, least: 1 },
];

const choice = { figure: null, axis: 0, round: null };
let view;

export function drawChart(latest = view) {
  if (!(view = latest)) return;
  FIGURES.metric.name = capital(view.metric_title);
  const offered = Object.keys(FIGURES).filter((name) => seriesOf(name).some(({ points }) => points.length));
  const figure = offered.includes(choice.figure) ? choice.figure : offered[0] ?? "accuracy";
  const series = seriesOf(figure);
  const title = figure === "loss" ? "Training loss" : `${FIGURES[figure].name} by tier`;
  const source = { gateway: "on the test data", devices: "on the devices' held-out data" }[view.scored_by];
  draw($("#chart"),
    head(title, h("span.note", figure === "loss" ? "the devices' mean" : source),
      h("div.switches",
        offered.length > 1 && switcher("Figure", "figure", offered.map((name) => [name, FIGURES[name].name]), figure),
        switcher("Against", "axis", AXES.map(({ name }, at) => [at, name]), choice.axis))),
    h("div.legend", view.tier_order.map((name) => legend(name, figure))),
    offered.length ? plot(title, series, FIGURES[figure]) : h("div.blank", empty("The curves start with the first round.")));
}

function choose(changes) {
  Object.assign(choice, changes);
  drawChart();
}

function switcher(label, key, options, chosen) {
  const one = ([value, name]) => button("", name, () => choose({ [key]: value }), { "aria-pressed": `${value === chosen}` });
  return h("div.switch", { role: "group", "aria-label": label, "data-key": key }, options.map(one));
}

function seriesOf(figure) {
  if (figure === "loss") return [{ name: "loss", colour: "var(--soft)", points: view.curves.loss }];
  return view.tier_order.map((name) => ({ name, colour: hue(view, name), points: view.curves[figure][name] }));
}

function legend(name, figure) {
  const accuracy = figure === "metric" ? view.curves.metric[name].at(-1)?.[VALUE] : view.accuracy[name];
  const rmse = view.rmse[name];
  const score = accuracy == null && rmse != null ? short(rmse) : percent(accuracy, 1);
  const size = `${number(view.tiers[name].parameters)} parameters, ${count(view.tier_devices[name], "device")}`;
  return h("div", tierName(view, name), h("strong", score), h("span.note", size));
}

/** Round numbers that enclose the range. */
function ticks(low, high, about, unit = 1, least = 0) {
  const rough = (high - low || Math.abs(high) || 1) / unit / about;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, unit * power * [1, 2, 5, 10].find((times) => times * power >= rough * 0.999));
  const first = Math.floor(low / step + 1e-9);
  const steps = Math.min(20, Math.max(1, Math.ceil(high / step - 1e-9) - first));
  return Array.from({ length: steps + 1 }, (_, at) => (first + at) * step);
}

function plot(title, series, figure) {
  const width = Math.max(240, $("#chart").clientWidth - 2 * parseFloat(getComputedStyle($("#chart")).paddingLeft));
  const { axis } = choice;
  const all = series.flatMap(({ points }) => points).sort((one, other) => one[0] - other[0]);
  const [values, most] = [all.map((point) => point[VALUE]), all.at(-1)[axis] || 1];
  const across = ticks(0, most, Math.max(4, width / 110), AXES[axis].unit(most), AXES[axis].least).filter((at) => at <= most);
  const up = ticks(Math.min(...values), Math.max(...values), 6);
  const x = (at) => +(EDGE.left + (at / most) * (width - EDGE.left - EDGE.right)).toFixed(1);
  const y = (at) => +(EDGE.top + ((up.at(-1) - at) / (up.at(-1) - up[0])) * (HEIGHT - EDGE.top - EDGE.bottom)).toFixed(1);
  const picked = choice.round == null ? null : nearest(all, (point) => point[0] - choice.round);

  const rounds = [...new Set(all.map(([round]) => round))];
  const point = ({ clientX, currentTarget }) => {
    const at = clientX - currentTarget.getBoundingClientRect().left;
    choose({ round: nearest(all, (one) => x(one[axis]) - at)[0] });
  };
  const keydown = (event) => {
    const at = picked ? rounds.indexOf(picked[0]) : rounds.length;
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: Infinity }[event.key];
    if (to == null) return;
    event.preventDefault();
    choose({ round: rounds[Math.min(rounds.length - 1, Math.max(0, to))] });
  };
  const leave = () => choose({ round: null });
  const on = { pointermove: point, pointerdown: point, mouseleave: leave, blur: leave, keydown };

  const line = ({ name, colour, points }, index) => {
    const dot = picked ? points.find(([round]) => round === picked[0]) : points.at(-1);
    const d = points.map((one, at) => `${at ? "L" : "M"}${x(one[axis])} ${y(one[VALUE])}`).join("");
    return h("g.series", { "data-key": name, vars: { hue: colour } },
      h("path", { d, "stroke-dasharray": DASHES[Math.floor(index / 6) % DASHES.length] }),
      dot && h("circle", { cx: x(dot[axis]), cy: y(dot[VALUE]), r: 4 }));
  };
  const anchor = (at) => (x(at) > width - 30 ? "end" : "middle");
  return h("div.plot", { "data-key": "plot", tabindex: 0, role: "group", "aria-label": `${title}. Arrow keys read each round`, on },
    h("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, height: HEIGHT, "aria-hidden": "true" },
      h("g.axes",
        up.map((at) => h("line", { x1: EDGE.left, x2: width - EDGE.right, y1: y(at), y2: y(at) })),
        up.map((at) => h("text", { x: EDGE.left - 8, y: y(at) + 4, "text-anchor": "end" }, figure.tick(at))),
        across.map((at) => h("text", { x: x(at), y: HEIGHT - 6, "text-anchor": anchor(at) }, AXES[axis].tick(at)))),
      picked && h("line.cursor", { x1: x(picked[axis]), x2: x(picked[axis]), y1: EDGE.top, y2: HEIGHT - EDGE.bottom }),
      series.map(line)),
    h("div", { "aria-live": "polite" }, picked && reading(picked, series, figure, x(picked[axis]), width)));
}

function reading([round, seconds, sent], series, figure, at, width) {
  const row = ({ name, colour, points }) =>
    h("p", h("span.tier", { vars: { hue: colour } }, name), " ", h("strong", figure.show(points.find((one) => one[0] === round)?.[VALUE])));
  return h(`div.reading.${at > width / 2 ? "before" : "after"}`, { vars: { at: `${at}px` } },
    h("strong", `Round ${number(round)}`), h("p.note", `${duration(seconds)}, ${bytes(sent)}`), series.map(row));
}

function nearest(points, distance) {
  return points.reduce((best, one) => (Math.abs(distance(one)) < Math.abs(distance(best)) ? one : best));
}
