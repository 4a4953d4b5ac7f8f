// One answer, as the steps that wrote it.
import { Passage } from "./passage.js";

const PASSAGES = ["reasoning", "content"];

const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);

export const acceptedIn = (step) => step.pieces.filter((piece) => piece.drafter).length;

/** Keep what the page needs of an event. `previous` is the one before it in the same request. */
export function stepOf({ step, choices: [{ delta, finish_reason }] }, previous) {
  // A limit may fall inside a character, whose first bytes must not stay in a continued answer.
  const whole = (text = "") => (finish_reason === "length" ? text.replace(/\ufffd$/, "") : text);
  return {
    seconds: previous ? step.seconds - previous.step.seconds : null, // the first reads the prompt
    reasoning: whole(delta.reasoning_content),
    content: whole(delta.content),
    pieces: step.pieces,
    checked: step.checked,
    tree: step.tree.map(({ label, parent, drafter, chance, accepted }) => {
      return { label, parent, drafter, accepted, percent: Math.round(100 * chance) };
    }),
  };
}

export class Answer {
  steps = [];
  reasoning = new Passage();
  content = new Passage();
  #unplaced = []; // the latest pieces, whose text is in neither passage yet

  constructor(steps = []) {
    for (const step of steps) this.add(step);
  }

  /** Rebuild a stored answer. Text whose steps were not stored becomes one step with no tree. */
  static from(texts, steps) {
    const stepped = new Answer(steps ?? []);
    const agrees = PASSAGES.every((name) => texts[name].startsWith(stepped[name].text));
    const answer = agrees ? stepped : new Answer();
    const [reasoning, content] = PASSAGES.map((name) => texts[name].slice(answer[name].text.length));
    if (reasoning || content) answer.add({ seconds: null, reasoning, content, pieces: [], checked: 0, tree: null });
    return answer;
  }

  /** Take the new steps of a later copy of this answer. If it is no such copy, return that instead. */
  grownTo(later) {
    const isSame = (step, index) => PASSAGES.every((name) => step[name] === later.steps[index]?.[name]);
    if (!this.steps.every(isSame)) return later;
    for (const step of later.steps.slice(this.steps.length)) this.add(step);
    return this;
  }

  get texts() {
    return { reasoning: this.reasoning.text, content: this.content.text };
  }

  startsWith(texts) {
    return PASSAGES.every((name) => this[name].text.startsWith(texts[name]));
  }

  get length() {
    return this.reasoning.text.length + this.content.text.length;
  }

  get isEmpty() {
    return this.length === 0;
  }

  get tokens() {
    return sum(this.steps, (step) => step.pieces.length);
  }

  /** Whether all its text has its tokens. A full storage keeps the text alone. */
  get hasAllTokens() {
    return this.steps.every((step) => step.tree || step.pieces.length);
  }

  /** As everywhere in Outrider, speed is of the tokens after the first. A figure may be NaN. */
  get figures() {
    const timed = this.steps.filter((step) => step.seconds !== null);
    const tokens = sum(timed, (step) => step.pieces.length);
    return {
      speed: tokens / sum(timed, (step) => step.seconds),
      stride: tokens / timed.length,
      acceptance: sum(this.steps, acceptedIn) / sum(this.steps, (step) => step.checked),
    };
  }

  /** The index of the step that accepted most guesses, in the content if there is any. */
  get bestStep() {
    const rank = (step) => [Boolean(step.content), acceptedIn(step), step.checked];
    const ranked = this.steps.map((step, index) => ({ index, rank: rank(step) }));
    ranked.sort((a, b) => b.rank.map((value, n) => value - a.rank[n]).find(Boolean) ?? 0);
    return ranked[0].index;
  }

  add(step) {
    const index = this.steps.push(step) - 1;
    if (step.seconds === null) this.#unplaced = [];
    this.#unplaced.push(...step.pieces.map(({ text, drafter }) => ({ text, drafter, step: index })));
    this.#place(step.reasoning, this.reasoning);
    this.#place(step.content, this.content);
  }

  /** Find the pieces that wrote `text`. They also hold marks such as <think>, which it lacks. */
  #place(text, passage) {
    if (!text) return;
    const written = this.#unplaced.map((piece) => piece.text).join("");
    const start = written.lastIndexOf(text);
    if (start < 0) return passage.append({ text, step: this.steps.length - 1, drafter: null });
    const skipped = this.#take(start);
    // The server trims the start of a thought, even of one that is being continued.
    const isGap = passage.text && !written.slice(0, start).trim();
    for (const piece of [...(isGap ? skipped : []), ...this.#take(text.length)]) passage.append(piece);
  }

  /** Remove so much text from the unplaced pieces, and return it as pieces. */
  #take(length) {
    const taken = [];
    while (length > 0) {
      const piece = this.#unplaced.shift();
      if (piece.text) taken.push({ ...piece, text: piece.text.slice(0, length) });
      if (piece.text.length > length) this.#unplaced.unshift({ ...piece, text: piece.text.slice(length) });
      length -= piece.text.length;
    }
    return taken;
  }
}
