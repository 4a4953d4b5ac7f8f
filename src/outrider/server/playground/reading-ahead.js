// While the user types, the server reads the conversation and the draft, so the answer starts sooner.
import * as attachments from "./attachments.js";
import * as api from "./chat/api.js";
import { isBlind } from "./chat/images.js";
import { Prompt } from "./chat/prompt.js";
import { messageOf } from "./chat/turn.js";
import * as connection from "./connection.js";
import * as navigation from "./navigation.js";
import * as settings from "./settings.js";
import * as transcript from "./transcript.js";
import { byId } from "./view/dom.js";

const PAUSE = 300; // milliseconds from a change until the draft is sent

let timer = null;
let latest = { sent: "", controller: null, isSlow: false };

async function send() {
  timer = null;
  const [model, { running, path }] = [connection.loadedModel(), transcript.conversation];
  if (!model || running || !settings.areValid()) return;
  if (latest.isSlow) return soon();
  const draft = messageOf({ text: byId("prompt").value, images: isBlind(model) ? [] : attachments.images() });
  const prompt = new Prompt({ ...settings.fields(), model: model.id }, path, [draft]);
  const sent = JSON.stringify(prompt.request);
  if (sent === latest.sent || !prompt.request.messages.some((message) => message.content)) return;
  latest.controller?.abort();
  // Images may take longer than a pause to send. If each change ended that, they would never arrive.
  const mine = (latest = { sent, controller: new AbortController(), isSlow: prompt.hasImages });
  const { signal } = mine.controller;
  try {
    await prompt.fit(model.max_context ?? null, signal);
    await api.readAhead(prompt.request, signal);
  } catch {
    // The real request will fail in the same way, and say why.
  }
  mine.isSlow = false;
}

/** Steady typing does not put this off, as a pasted text should be read meanwhile. */
function soon() {
  timer ??= setTimeout(send, PAUSE);
}

export function start() {
  for (const id of ["prompt", "settings", "model"]) byId(id).addEventListener("input", soon);
  attachments.events.addEventListener("changed", soon);
  navigation.events.addEventListener("moved", soon);
  connection.events.addEventListener("connected", soon); // at the start, and after each answer
}
