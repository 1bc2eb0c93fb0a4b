// Giving orders: at once, or through a dialog when they need details or are hard to undo.

import * as api from "./api.js";
import { $, draw, h } from "./dom.js";
import { bytes, capital, number, percent, rate, short } from "./format.js";
import { button, facts } from "./parts.js";

const MOST_LINES = 6;
let fading;

export const act = (order) => report(api.order(order));
export const saveModel = (url) => report(api.download(url));

export function rollBack(round) {
  dialog(`Roll back to round ${number(round)}?`,
    h("p", "Devices are offered that version's models, and training goes on from it. What was learned since is set aside."),
    "Roll back", () => api.order({ order: "rollback", round }));
}

export function promote(round) {
  dialog(`Promote round ${number(round)}?`,
    h("p", "Devices are offered the models of that version that were held back, whatever their scores."),
    "Promote", () => api.order({ order: "promote" }));
}

export function backUp() {
  dialog("Download a backup",
    [h("p", "The archive holds the job, the weights, the history and the models. A broker can start on it."),
      h("p", h("strong", "Secrets are left out: "), h("code", "site/"), ", with the site's keys and passwords, and any token. To keep those too, run ",
        h("code", "tierfed control STATE backup DIR"), " on the gateway.")],
    "Download", () => api.download("api/backup", true));
}

export async function changeJob() {
  const answers = await Promise.all(["api/bundles", "api/overview"].map(api.get)).catch(complain);
  if (!answers) return;
  const [{ bundles }, view] = answers;
  const keep = (setting) =>
    h("label.check", h("input", { type: "checkbox", name: "keep", value: setting.split("=")[0].trim(), checked: true }), "Keep ", h("code", setting));
  dialog("Change the job",
    [h("label", "Settings, one on each line",
      h("textarea", { name: "settings", rows: 4, spellcheck: "false", autocapitalize: "off", placeholder: "train.lr=0.01\nround.devices=20" })),
    view.settings.in_force.map(keep),
    h("label", "Bundle", h("select", { name: "bundle" }, h("option", { value: "" }, "Keep the present one"), bundles.map((name) => h("option", { value: name }, name)))),
    h("p.note", "To offer a bundle here, copy it into ", h("code", "bundles/"), " in the state folder. One with another model starts a new run. Choose an ",
      h("code", "earlier/"), " one to go back to that run.")],
    "Apply", async (form) => {
      const settings = form.settings.value.split("\n").map((line) => line.trim()).filter(Boolean);
      const unset = [...form].filter((field) => field.name === "keep" && !field.checked).map((field) => field.value);
      if (!settings.length && !unset.length && !form.bundle.value) throw new Error("give a setting or choose a bundle");
      const said = await api.order({ order: "switch", bundle: form.bundle.value || null, settings, unset });
      const [outcome, ...details] = said.split("\n");
      return [outcome, details.slice(0, MOST_LINES).map((line) => [h("br"), line]), details.length > MOST_LINES && [h("br"), "The rest is under “Changes to the job”."]];
    });
}

export async function showDevice(id) {
  const device = await api.get(`api/devices/${encodeURIComponent(id)}`).catch(complain);
  if (!device) return;
  const { report, estimate } = device;
  const ifKnown = (value, show) => (value == null ? null : show(value));
  dialog(id, facts([
    ["In quarantine", device.quarantine],
    ["Last passed over", device.reason && `round ${number(device.reason_round)}: ${device.reason}`],
    ["Last error", device.error],
    ["Tier", device.tier],
    ["Holds the model", device.model],
    ["Samples", number(report.samples ?? 0)],
    ["Samples with no label", ifKnown(report.unlabelled, number)],
    ["Updates", `${number(device.updates)} used, ${number(device.clipped)} clipped`],
    ["Last trained", device.trained ? `round ${number(device.trained)}, loss ${short(device.loss)}` : "never"],
    ["Messages refused", number(device.refused)],
    ["Bad updates in a row", number(device.strikes)],
    ["Battery", ifKnown(report.battery, (charge) => `${percent(charge)}, lowest ${percent(device.battery_min)}`)],
    ["Solar panel", ifKnown(report.harvest, (watts) => `${short(watts)} W`)],
    ["Temperature", ifKnown(report.temperature, (degrees) => `${short(degrees)} °C`)],
    ["Free memory", ifKnown(report.memory, bytes)],
    ["Link", ifKnown(estimate.link, rate)],
    ["Speed", ifKnown(estimate.speed, (speed) => `${short(speed / 1e6)} million operations a second`)],
    ["Compression", ifKnown(device.density, (density) => `${percent(density, 1)} of entries, ${device.bits} bits`)],
  ]));
}

/** `submit` gives what to say. If it throws, the dialog stays open with the reason. */
function dialog(title, body, verb, submit) {
  const [box, problem] = [$("dialog"), h("p.error", { role: "alert" })];
  const go = verb && h("button.primary", verb);
  const send = async (event) => {
    event.preventDefault();
    if (go.ariaDisabled) return;
    [go.ariaDisabled, go.textContent, problem.textContent] = ["true", "Working…", ""];
    try {
      done(await submit(event.target.elements));
      if (go.isConnected) box.close();
    } catch (error) {
      if (box.open && go.isConnected) problem.textContent = capital(error.message);
      else complain(error);
    }
    [go.ariaDisabled, go.textContent] = [null, verb];
  };
  const buttons = h("div.buttons", button("", verb ? "Cancel" : "Close", () => box.close()), go);
  box.replaceChildren(h("form", { on: { submit: send } }, h("h2", { id: "dialog-title" }, title), body, problem, buttons));
  box.showModal();
}

const report = (request) => request.then(done, complain);
const complain = (error) => toast("p.bad", capital(error.message), 12);

function done(said) {
  toast("p", said, 6);
  document.dispatchEvent(new Event("ordered"));
}

function toast(selector, text, seconds) {
  draw($("#toast"), h(selector, text));
  clearTimeout(fading);
  fading = setTimeout(() => draw($("#toast")), 1000 * seconds);
}
