// The requests that write a turn's answer: asking, racing, or continuing what is there.
import { Answer, stepOf } from "./answer.js";
import * as api from "./api.js";
import { blindness, isBlind } from "./images.js";
import { Prompt } from "./prompt.js";

const TOO_LONG = {
  system: "The system prompt is too long for this model.",
  question: "This message is too long for this model.",
};
const FULL = "The answer has filled the model's context.";

export class Writer {
  #turn;
  #model;
  #signal;
  #onProgress;

  /** `model` is an entry of /v1/models. `onProgress` is given the answer whenever that has grown. */
  constructor(turn, model, signal, onProgress) {
    [this.#turn, this.#model, this.#signal, this.#onProgress] = [turn, model, signal, onProgress];
  }

  /** Return the state in which the turn ended. `fields` holds the settings and the system message. */
  async write(fields, earlierTurns) {
    try {
      return await this.#write(fields, earlierTurns);
    } catch (problem) {
      // Of all the images in a chat, the server refuses only the question's.
      if (!/^messages\[\d+\]\.content\[/.test(problem.param)) throw problem;
      const listed = await api.models().catch(() => []); // the model may have been loaded only now
      const model = listed.find(({ id }) => id === this.#model.id);
      throw new api.Problem("refusal", isBlind(model) ? blindness(model) : problem.message, { culprit: "question" });
    }
  }

  async #write(fields, earlierTurns) {
    const last = this.#turn.kept.isEmpty ? this.#begin() : this.#continue();
    const prompt = new Prompt({ ...fields, model: this.#model.id }, earlierTurns, last);
    await prompt.fit(this.#model.max_context ?? null, this.#signal);
    while (true) {
      this.#turn.leftOut = prompt.leftOut;
      try {
        return await (this.#turn.plain ? this.#race(prompt) : this.#stream(this.#turn.answer, prompt));
      } catch (problem) {
        if (problem.kind !== "overflow") throw problem;
        if (!prompt.canShrink) throw tooLong(prompt.culprit, problem);
        // The server's memory may hold fewer tokens than the model's context.
        prompt.leftOut += 1;
        await prompt.fit(problem.context, this.#signal);
      }
    }
  }

  /** Return the last messages of the prompt, for a turn with no text yet. */
  #begin() {
    const turn = this.#turn;
    Object.assign(turn, { answer: new Answer(), plain: turn.plain && new Answer(), verdict: null, models: [] });
    return turn.messages.slice(0, 1);
  }

  /** Return the last messages of the prompt, which end inside the answer or its thought. */
  #continue() {
    const turn = this.#turn;
    [turn.answer, turn.plain] = [turn.kept, null];
    const [question, reply] = turn.messages;
    const openThought = (this.#model.thinking_opens_with ?? "<think>\n") + reply.reasoning_content;
    return [question, reply.content ? reply : { role: "assistant", content: openThought }];
  }

  /** The two run in turn, so that each has the machine to itself. */
  async #race(prompt) {
    const [seed] = crypto.getRandomValues(new Uint32Array(1));
    // With a salt of its own, neither run can look up an earlier answer.
    const lane = (drafters) => ({ drafters, seed, cache_salt: `${prompt.request.cache_salt} ${seed} ${drafters}` });
    const { plain, answer } = this.#turn;
    await this.#stream(plain, prompt, lane("none"));
    const state = await this.#stream(answer, prompt, lane("auto"));
    this.#turn.verdict = {
      equal: plain.reasoning.text === answer.reasoning.text && plain.content.text === answer.content.text,
      plainSpeed: plain.figures.speed || 0,
      speed: answer.figures.speed || 0,
    };
    return state;
  }

  async #stream(answer, prompt, moreFields = {}) {
    const [turn, model, tokensBefore] = [this.#turn, this.#model.id, answer.tokens];
    const request = { ...prompt.request, ...moreFields };
    if (request.messages.at(-1).role === "assistant") request.continue_final_message = true;
    const onReading = (reading) => {
      turn.progress.reading = reading;
      this.#onProgress(null);
    };
    let previous = null;
    for await (const event of api.steps(request, this.#signal, onReading)) {
      if (turn.models.at(-1) !== model) turn.models.push(model);
      answer.add(stepOf(event, previous));
      previous = event;
      turn.progress = { lastStep: performance.now() };
      this.#onProgress(answer);
    }
    if (previous?.choices[0].finish_reason !== "length") return "done";
    const hasFilledContext = answer.tokens - tokensBefore < (request.max_tokens ?? Infinity);
    if (hasFilledContext && !prompt.canShrink) turn.problem = { message: FULL, culprit: "answer", model };
    return "length";
  }
}

function tooLong(culprit, { message }) {
  return new api.Problem("refusal", culprit === "answer" ? FULL : `${TOO_LONG[culprit]} ${message}`, { culprit });
}
