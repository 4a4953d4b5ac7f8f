// What the model is sent for one answer, and how that is fitted into its context.
import * as api from "./api.js";
import { fitInRequest } from "./images.js";

const ANSWER_ROOM = 512; // tokens kept free for an answer with no limit, as in `outrider chat`
const IMAGE_WEIGHT = 2000; // bytes of text that take roughly as many tokens as an image

const partsOf = (messages) => messages.flatMap(({ content }) => (Array.isArray(content) ? content : []));
const urlsIn = (messages) => partsOf(messages).flatMap((part) => part.image_url?.url ?? []);

function bytesOf(messages) {
  const text = JSON.stringify(messages, (key, value) => (key === "image_url" ? undefined : value));
  return new Blob([text]).size + IMAGE_WEIGHT * urlsIn(messages).length;
}

export class Prompt {
  leftOut = 0; // of the earlier turns, the oldest first
  #fields;
  #earlier;
  #last;

  /** `fields` holds the model, the settings and the system message. `last` follows the `turns`. */
  constructor(fields, turns, last) {
    this.#fields = fields;
    this.#earlier = turns.filter((turn) => !turn.kept.isEmpty).map((turn) => turn.messages);
    this.#last = last;
  }

  get request() {
    return { ...this.#fields, messages: this.#messages(this.leftOut) };
  }

  get hasImages() {
    return urlsIn(this.#messages(this.leftOut)).length > 0;
  }

  get canShrink() {
    return this.leftOut < this.#earlier.length;
  }

  /** What to blame when it cannot shrink: the "system" prompt, the "question" or a continued "answer". */
  get culprit() {
    if (bytesOf(this.#fields.messages) > bytesOf(this.#last)) return "system";
    return this.#last.at(-1).role === "user" ? "question" : "answer";
  }

  /** Leave out the fewest turns that make room for an answer. A context of null is asked for. */
  async fit(context, signal) {
    const fits = (leftOut) => this.#fits(this.#messages(leftOut), context, signal);
    if (!this.canShrink || (await fits(this.leftOut))) return;
    let [low, high] = [this.leftOut + 1, this.#earlier.length];
    while (low < high) {
      const middle = Math.floor((low + high) / 2);
      if (await fits(middle)) high = middle;
      else low = middle + 1;
    }
    this.leftOut = low;
  }

  #messages(leftOut) {
    return [...this.#fields.messages, ...this.#earlier.slice(leftOut).flat(), ...this.#last];
  }

  async #fits(messages, context, signal) {
    const urls = urlsIn(messages);
    if (!fitInRequest(urls)) return false;
    // A token of text has at least one byte, so a short chat need not be counted.
    if (context && !urls.length && bytesOf(messages) < context / 2) return true;
    const { model, max_tokens, enable_thinking } = this.#fields;
    try {
      const counted = await api.tokenize({ model, messages, chat_template_kwargs: { enable_thinking } }, signal);
      const size = context ?? counted.max_model_len;
      return counted.count <= size - Math.min(max_tokens ?? ANSWER_ROOM, size / 4);
    } catch (problem) {
      if (problem.kind === "overflow") return false;
      throw problem;
    }
  }
}
