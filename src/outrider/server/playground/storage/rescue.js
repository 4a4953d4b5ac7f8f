// A page that is closing cannot wait for the database. So it leaves its unsaved turns in local
// storage, which is written at once, and the next page that opens takes them from there.
import { Turn } from "../chat/turn.js";
import { allTabs } from "./local.js";
import { VERSION } from "./shapes.js";

const nameOf = (id, turnId) => `unsaved.${id}.${turnId}`;

export function leave({ id, title, unsaved }) {
  for (const turn of unsaved) {
    const record = { version: VERSION, ...turn.record };
    const text = { id, title, record: turn.progress ? { ...record, state: "interrupted" } : record };
    allTabs.save(nameOf(id, turn.id), text); // first, in case that the steps do not fit
    allTabs.save(nameOf(id, turn.id), { ...text, steps: { version: VERSION, ...turn.steps } });
  }
}

/** Return each turn that was left, with its conversation's id and title, the oldest first. */
export function leftTurns() {
  const left = allTabs.names("unsaved.").map((name) => allTabs.load(name)).filter(Boolean);
  left.sort((a, b) => a.record.created - b.record.created);
  return left.map(({ id, title, record, steps }) => ({ id, title, turn: new Turn().load(record, steps) }));
}

/** Remove what was left of one turn, or else of the whole conversation. */
export function remove(id, turnId = null) {
  const names = turnId === null ? allTabs.names(nameOf(id, "")) : [nameOf(id, turnId)];
  for (const name of names) allTabs.remove(name);
}
