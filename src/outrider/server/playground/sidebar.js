// The list of conversations: searching it, and renaming, exporting and deleting them.
import { titleOf } from "./chat/conversation.js";
import * as navigation from "./navigation.js";
import { asJson, asText } from "./storage/exports.js";
import * as library from "./storage/library.js";
import { arrange, byId, download, setText } from "./view/dom.js";
import { EntryView } from "./view/entry.js";

const actions = {
  rename: (id, title) => titleOf(title) && library.rename(id, titleOf(title)),
  exportText: async (id) => download(asText(await library.open(id))),
  exportJson: async (id) => download(asJson(await library.open(id))),
  remove(id, title) {
    if (confirm(`Delete “${title}” for good?`)) library.remove(id);
  },
  onOpen() {
    if (byId("chats").matches(":popover-open")) byId("chats").hidePopover();
  },
};

let views = new Map(); // an EntryView for each listed conversation, by its id
let isListing = false;
let isStale = false;

/** Changes that come while the list is being read are all met by one more reading. */
async function update() {
  isStale = true;
  if (isListing) return;
  for (isListing = true; isStale; ) {
    isStale = false;
    const query = byId("search").value.trim();
    show(await library.list(query), query);
  }
  isListing = false;
}

function show(listed, query) {
  views = new Map(listed.map(({ id }) => [id, views.get(id) ?? new EntryView(id, actions)]));
  for (const { id, title } of listed) views.get(id).update(title, id === navigation.address());
  arrange(byId("entries"), [...views.values()].map(({ view }) => view));
  const none = query ? `No conversation has “${query}”.` : "Your conversations will be listed here.";
  setText(byId("no-entries"), listed.length ? "" : none);
}

export function start() {
  for (const type of ["changed", "deleted"]) library.events.addEventListener(type, update);
  navigation.events.addEventListener("moved", update);
  addEventListener("click", ({ target }) => views.forEach((view) => view.foldUnlessOwn(target)));
  byId("search").oninput = update;
  update();
}
