// While the user types, the server reads the conversation and the draft, so the answer starts sooner.
import * as api from "./chat/api.js";
import { Prompt } from "./chat/prompt.js";
import * as connection from "./connection.js";
import * as navigation from "./navigation.js";
import * as settings from "./settings.js";
import * as transcript from "./transcript.js";
import { byId } from "./view/dom.js";

const PAUSE = 300; // milliseconds from a change until the draft is sent

let timer = null;
let latest = { sent: "", controller: null };

async function send() {
  timer = null;
  const [model, { running, path }] = [connection.loadedModel(), transcript.conversation];
  if (!model || running || !settings.areValid()) return;
  const draft = { role: "user", content: byId("prompt").value };
  const prompt = new Prompt({ ...settings.fields(), model: model.id }, path, [draft]);
  const sent = JSON.stringify(prompt.request);
  if (sent === latest.sent || !prompt.request.messages.some((message) => message.content)) return;
  latest.controller?.abort();
  latest = { sent, controller: new AbortController() };
  const { signal } = latest.controller;
  try {
    await prompt.fit(model.max_context ?? null, signal);
    await api.readAhead(prompt.request, signal);
  } catch {
    // The real request will fail in the same way, and say why.
  }
}

/** Steady typing does not put this off, as a pasted text should be read meanwhile. */
function soon() {
  timer ??= setTimeout(send, PAUSE);
}

export function start() {
  for (const id of ["prompt", "settings", "model"]) byId(id).addEventListener("input", soon);
  navigation.events.addEventListener("moved", soon);
  connection.events.addEventListener("connected", soon); // at the start, and after each answer
}
