// Staying in touch with the server: its key, its models, and whether it is there at all.
import * as api from "./chat/api.js";
import * as store from "./chat/store.js";
import { byId, setText } from "./view/dom.js";
import { colourOf } from "./view/legend.js";
import * as notices from "./view/notices.js";

const RETRY = 2000; // milliseconds between two tries to reach a server that is gone
const TYPING = 300; // milliseconds after the last keystroke, before a key is tried

/** Sends "connected" whenever the server has answered. */
export const events = new EventTarget();

let models = [];
let timer = null;
let tries = 0;

/** Return the chosen entry of /v1/models. */
export async function chosenModel(signal) {
  if (!models.length) showModels(await api.models(signal));
  return models.find((model) => model.id === byId("model").value);
}

export function loadedModel() {
  return models.find((model) => model.id === byId("model").value && model.loaded);
}

export async function check() {
  clearTimeout(timer);
  const mine = ++tries;
  const outcome = await api.models().catch((problem) => problem);
  if (mine !== tries) return; // a later try knows better
  if (outcome instanceof Error) return report(outcome);
  showModels(outcome);
  notices.clear("connection");
  if (document.activeElement === byId("key")) byId("prompt").focus();
  byId("key-form").hidden = true;
  events.dispatchEvent(new Event("connected"));
}

/** Show a problem with the key or the connection, until a check finds it mended. */
export function report({ kind, message }) {
  clearTimeout(timer);
  byId("key-form").hidden = kind !== "key";
  if (kind === "key") {
    notices.clear("connection");
    setText(byId("key-problem"), message);
    if (!byId("prompt").value && !document.querySelector(":popover-open, .editor")) byId("key").focus();
  } else {
    notices.clear("refusal"); // such as that the server is shutting down
    notices.show("connection", `${message} This page keeps trying to reach it.`);
    timer = setTimeout(check, RETRY);
  }
}

function showModels(listed) {
  const ids = listed.map((model) => model.id);
  if (String(ids) !== String(models.map((model) => model.id))) {
    const wanted = store.load("model");
    const names = ids.map((id) => id.split("/").at(-1));
    const shown = new Set(names).size === ids.length ? names : ids;
    byId("model").replaceChildren(...ids.map((id, index) => new Option(shown[index], id)));
    byId("model").value = ids.includes(wanted) ? wanted : (listed.find((model) => model.loaded) ?? listed[0]).id;
  }
  models = listed;
  Object.keys(models[byId("model").selectedIndex].drafters).forEach(colourOf);
}

byId("model").onchange = () => store.save("model", byId("model").value);
byId("key").value = store.load("key") ?? "";
api.useKey(byId("key").value);
byId("key").oninput = () => {
  api.useKey(byId("key").value);
  store.save("key", byId("key").value);
  clearTimeout(timer);
  timer = setTimeout(check, TYPING);
};
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  check();
};
