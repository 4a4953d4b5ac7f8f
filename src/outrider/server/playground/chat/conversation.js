// A conversation is a tree of turns, as each may have several versions. One path through it is shown.
import { drawnId } from "./turn.js";

const TITLE_LENGTH = 80; // characters

export function titleOf(text) {
  return [...text.trim().replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("");
}

export class Conversation {
  title = "";
  turns = []; // of all versions, the oldest first
  running = null; // an AbortController, while this tab writes an answer
  unsaved = new Set(); // the turns with changes that are not stored yet
  unreadable = new Map(); // what is stored in place of a damaged turn, by the turn's id
  isStored = false;
  isDeleted = false;
  #shown = new Map(); // the version that is shown after each turn, by that turn's id

  constructor(id = drawnId()) {
    this.id = id;
  }

  get isEmpty() {
    return !this.turns.length && !this.unreadable.size;
  }

  /** What the list of conversations needs, and `last`, by which the same path is shown next time. */
  get header() {
    const updated = this.turns.at(-1)?.created ?? Date.now();
    return { id: this.id, title: this.title, updated, last: this.path.at(-1)?.id ?? null };
  }

  /** The turns that are shown. A version stays shown when another tab adds a newer one. */
  get path() {
    const path = [];
    for (let parent = null; ; parent = path.at(-1).id) {
      const turn = this.#shown.get(parent) ?? this.#after(parent).at(-1);
      if (!turn) return path;
      this.#shown.set(parent, turn);
      path.push(turn);
    }
  }

  find(id) {
    return this.turns.find((turn) => turn.id === id);
  }

  versionsOf(turn) {
    return this.#after(turn.parent);
  }

  /** Make the path go through this turn. */
  show(turn) {
    for (let each = turn; each; each = this.find(each.parent)) this.#shown.set(each.parent, each);
  }

  /** Add a new turn and show it. It follows the turn with the id `parent`, or else the path. */
  add(turn, parent = this.path.at(-1)?.id ?? null) {
    turn.parent = parent;
    turn.created = Math.max(Date.now(), (this.turns.at(-1)?.created ?? 0) + 1);
    this.title ||= titleOf(turn.question.text) || titleOf(turn.question.images?.[0]?.name ?? "");
    this.turns.push(turn);
    this.show(turn);
  }

  /** Put unsaved turns in the place of any with their ids. Their parents may be loaded later. */
  restore(unsaved) {
    const isReplaced = (turn) => unsaved.some(({ id }) => id === turn.id);
    const others = (turns) => [...turns].filter((turn) => !isReplaced(turn));
    this.turns = [...others(this.turns), ...unsaved].sort((a, b) => a.created - b.created);
    this.unsaved = new Set([...others(this.unsaved), ...unsaved]);
    this.#shown.clear();
  }

  /** Take in turns that were loaded. One whose parent is damaged follows the turn made before it. */
  include(loaded) {
    this.turns = [...new Set([...this.turns, ...loaded])].sort((a, b) => a.created - b.created);
    const earlier = new Set([null]);
    this.turns.forEach((turn, index) => {
      if (!earlier.has(turn.parent)) turn.parent = this.turns[index - 1]?.id ?? null;
      earlier.add(turn.id);
    });
    for (const [parent, turn] of this.#shown) if (turn.parent !== parent) this.#shown.delete(parent);
  }

  #after(parent) {
    return this.turns.filter((turn) => turn.parent === parent);
  }
}
