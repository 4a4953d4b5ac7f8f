// While the user types, the server reads the conversation and the draft, so the answer starts sooner.
import * as api from "./chat/api.js";
import * as connection from "./connection.js";
import * as conversation from "./conversation.js";
import { byId } from "./view/dom.js";

const PAUSE = 300; // milliseconds from a change until the draft is sent

let timer = null;
let latest = { sent: "", controller: null };

function send() {
  timer = null;
  const [model, fields] = [connection.loadedModel(), conversation.fieldsWith(byId("prompt").value)];
  if (!model || !fields?.messages.some((message) => message.content)) return;
  const request = { ...fields, model: model.id };
  const sent = JSON.stringify(request);
  if (sent === latest.sent) return;
  latest.controller?.abort();
  latest = { sent, controller: new AbortController() };
  api.readAhead(request, latest.controller.signal);
}

/** Steady typing does not put this off, as a pasted text should be read meanwhile. */
function soon() {
  timer ??= setTimeout(send, PAUSE);
}

export function start() {
  for (const id of ["prompt", "settings", "model"]) byId(id).addEventListener("input", soon);
  connection.events.addEventListener("connected", soon); // at the start, and after each answer
}
