// A question with its answer. An edited question or a regenerated answer is another turn.
import { Answer } from "./answer.js";

const ABANDONED = 5000; // milliseconds without a save, after which no tab is writing a turn

export function drawnId(bytes = 8) {
  const drawn = crypto.getRandomValues(new Uint8Array(bytes));
  return Array.from(drawn, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** A question as the API takes it. */
export function messageOf({ text, images = [] }) {
  const parts = images.filter(({ url }) => url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (!parts.length) return { role: "user", content: text };
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}

export class Turn {
  id = drawnId();
  parent = null; // the id of the turn before it. Turns with the same parent are versions of each other.
  created = 0;
  saved = 0; // when it was last stored, by any tab
  answer = new Answer();
  plain = null; // in a race: the answer without guesses
  verdict = null; // of a finished race: { equal, plainSpeed, speed }
  models = []; // those that wrote the answer, in order
  state = "running"; // or "done", "length", "stopped", "failed" or "interrupted" (by closing the page)
  problem = null; // why the answer could not go on: { message, culprit, model }
  leftOut = 0; // how many of the oldest turns did not fit into the context
  progress = null; // only while this tab writes it: { lastStep, isLoading, reading }

  /** `question` is `{ text, images }`, and never changes. It may lack `images`. */
  constructor(question, racing = false) {
    this.question = question;
    if (racing) this.plain = new Answer();
  }

  /** Take over what is stored. `steps` may be missing, which costs only the colours and trees. */
  load(record, steps) {
    const { id, parent, created, saved, question, verdict, models, state, problem, leftOut } = record;
    Object.assign(this, { id, parent, created, saved, verdict, models, state, problem, leftOut });
    this.question ??= question; // one that is here has its images' data
    this.answer = this.answer.grownTo(Answer.from(record.answer, steps?.answer));
    this.plain = record.plain && (this.plain ?? new Answer()).grownTo(Answer.from(record.plain, steps?.plain));
    return this;
  }

  /** What is stored of it, but for the steps and the images' data. */
  get record() {
    const { id, parent, created, saved, verdict, models, state, problem, leftOut } = this;
    const question = { ...this.question, images: this.question.images?.map(({ id, name }) => ({ id, name })) };
    const texts = { answer: this.answer.texts, plain: this.plain?.texts ?? null };
    return { id, parent, created, saved, question, ...texts, verdict, models, state, problem, leftOut };
  }

  get steps() {
    return { answer: this.answer.steps, plain: this.plain?.steps ?? null };
  }

  /** Whether it has all the text of this record, so that storing it in the record's place loses none. */
  covers(record) {
    const isCovered = (texts) => this.answer.startsWith(texts) || this.plain?.startsWith(texts);
    return [record.answer, record.plain].filter(Boolean).every(isCovered);
  }

  /** Its state as this tab sees it. That is "elsewhere" while another tab is writing it. */
  get status() {
    if (this.state !== "running" || this.progress) return this.state;
    return Date.now() - this.saved < ABANDONED ? "elsewhere" : "interrupted";
  }

  /** The answer that the conversation goes on from. A race may have ended in either lane. */
  get kept() {
    return (this.plain?.length ?? 0) > this.answer.length ? this.plain : this.answer;
  }

  /** The question and the answer so far, as the API takes them. */
  get messages() {
    const { content, reasoning } = this.kept.texts;
    const reply = { role: "assistant", content, reasoning_content: reasoning || null };
    return [messageOf(this.question), reply];
  }
}
