// Each conversation has an address, `#` and its id. The address without one is a new chat.
import * as attachments from "./attachments.js";
import { Conversation } from "./chat/conversation.js";
import * as drafts from "./storage/drafts.js";
import * as library from "./storage/library.js";
import * as transcript from "./transcript.js";
import { byId } from "./view/dom.js";
import * as notices from "./view/notices.js";

const MISSING = "This browser has no conversation at that address. This is a new one.";
const DELETED = "The conversation was deleted. This is a new one.";

/** Sends "moved" when the address has changed. */
export const events = new EventTarget();

/** The id in the address, or "". */
export const address = () => location.hash.slice(1);

/** A promise, kept once the conversation at the address is on screen. */
export let opened = Promise.resolve();

export function start() {
  const migrated = library.migrate();
  library.recover();
  if (migrated && !address()) nameAddress(migrated, drafts.load(""));
  addEventListener("hashchange", follow);
  follow();
}

export function newChat() {
  if (address()) history.pushState(null, "", location.pathname);
  follow();
  byId("prompt").focus();
}

/** Give a new chat its address. Its draft moves there too. */
export function nameAddress(id, draft) {
  drafts.discard(address());
  drafts.save(id, draft);
  attachments.moveTo(id);
  history.replaceState(null, "", `#${id}`);
  events.dispatchEvent(new Event("moved"));
}

function follow() {
  notices.clear("address");
  byId("prompt").value = drafts.load(address());
  attachments.show(address());
  opened = open(address());
}

async function open(id) {
  const conversation = id ? await library.open(id) : new Conversation();
  if (id !== address()) return; // the user has moved on
  // If the storage has only failed for now, the address still leads to it after a reload.
  if (id && conversation.isEmpty) notices.show("address", MISSING, false);
  transcript.show(conversation.isEmpty ? new Conversation() : conversation);
  events.dispatchEvent(new Event("moved"));
}

library.events.addEventListener("deleted", ({ detail: id }) => {
  if (id !== address()) return;
  const draft = byId("prompt").value;
  history.replaceState(null, "", location.pathname);
  drafts.save("", [drafts.load(""), draft].filter(Boolean).join("\n\n"));
  attachments.moveTo("");
  follow();
  notices.show("address", DELETED, false);
});
