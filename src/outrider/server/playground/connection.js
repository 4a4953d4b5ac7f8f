// Staying in touch with the server: its key, its models, and whether it is there at all.
import * as api from "./chat/api.js";
import { allTabs, thisTab } from "./storage/local.js";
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

/** `isSubmitted` says that the user has pressed Enter in the key's field. */
export async function check(isSubmitted = false) {
  clearTimeout(timer);
  const mine = ++tries;
  const outcome = await api.models().catch((problem) => problem);
  if (mine !== tries) return; // a later try knows better
  if (outcome instanceof Error) return report(outcome);
  showModels(outcome);
  notices.clear("connection");
  // A key is taken while it is typed, so the user's Enter may still come. It must not send a draft.
  const isSafe = isSubmitted || !byId("prompt").value;
  if (document.activeElement === byId("key")) byId(isSafe ? "prompt" : "scroller").focus();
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
    notices.show("connection", `${message} This page keeps trying.`);
    timer = setTimeout(check, RETRY);
  }
}

function showModels(listed) {
  const ids = listed.map((model) => model.id);
  if (String(ids) !== String(models.map((model) => model.id))) {
    const wanted = allTabs.load("model");
    const names = ids.map((id) => id.split("/").at(-1));
    const shown = new Set(names).size === ids.length ? names : ids;
    byId("model").replaceChildren(...ids.map((id, index) => new Option(shown[index], id)));
    byId("model").value = ids.includes(wanted) ? wanted : (listed.find((model) => model.loaded) ?? listed[0]).id;
  }
  models = listed;
  Object.keys(models[byId("model").selectedIndex].drafters ?? {}).forEach(colourOf);
}

byId("model").onchange = () => allTabs.save("model", byId("model").value);
byId("key").value = thisTab.load("key") ?? "";
api.useKey(byId("key").value);
byId("key").oninput = () => {
  api.useKey(byId("key").value);
  thisTab.save("key", byId("key").value);
  clearTimeout(timer);
  timer = setTimeout(check, TYPING);
};
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  check(true);
};
