// The unsent message of each conversation. An id of "" stands for a new chat.
// A tab keeps its own copy too, so that a reload never shows what another tab has typed since.
import { allTabs, thisTab } from "./local.js";

const nameOf = (id) => (id ? `draft.${id}` : "draft");

export function load(id) {
  return thisTab.load(nameOf(id)) ?? allTabs.load(nameOf(id)) ?? "";
}

export function save(id, text) {
  if (text) for (const area of [thisTab, allTabs]) area.save(nameOf(id), text);
  else discard(id);
}

/** Drop this tab's draft, but not another that a second tab has stored since. */
export function discard(id) {
  if (allTabs.load(nameOf(id)) === load(id)) allTabs.remove(nameOf(id));
  thisTab.remove(nameOf(id));
}

export function remove(id) {
  for (const area of [thisTab, allTabs]) area.remove(nameOf(id));
}
