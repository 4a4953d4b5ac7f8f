// The edits that are open in this tab, as `{ text, images }`. They outlast their turn's view, which
// goes when another version or conversation is shown. After a reload, only their text is left.
import { thisTab } from "./local.js";

const edits = new Map(); // by name

const nameOf = ({ id, created }) => `edit.${id}.${created}`; // ids from version 1 are not unique

export function load(turn) {
  const text = thisTab.load(nameOf(turn));
  return edits.get(nameOf(turn)) ?? (text === null ? null : { ...turn.question, text });
}

export function save(turn, question) {
  edits.set(nameOf(turn), question);
  thisTab.save(nameOf(turn), question.text);
}

export function discard(turn) {
  edits.delete(nameOf(turn));
  thisTab.remove(nameOf(turn));
}
