// A question with its answer, and the requests that write the answer.
import { Answer, stepOf } from "./answer.js";
import * as api from "./api.js";

export class Turn {
  answer = new Answer();
  plain = null; // in a race: the answer without guesses
  verdict = null; // of a finished race: { equal, plainSpeed, speed }
  model = "";
  state = "running"; // or "done", "length", "stopped", "failed" or "interrupted" (by a reload)

  constructor(question, racing = false) {
    this.question = question;
    if (racing) this.plain = new Answer();
  }

  static from({ question, answer, plain, verdict, model, state }) {
    return Object.assign(new Turn(question), {
      answer: Answer.from(answer),
      plain: plain && Answer.from(plain),
      verdict,
      model,
      state: state === "running" ? "interrupted" : state,
    });
  }

  /** The answer that the conversation goes on from. A race may have ended in either lane. */
  get kept() {
    return (this.plain?.length ?? 0) > this.answer.length ? this.plain : this.answer;
  }

  /** What later turns tell the model of this one: nothing, if it was never answered. */
  get messages() {
    if (this.kept.isEmpty) return [];
    const { content, reasoning } = this.kept;
    const reply = { role: "assistant", content: content.text, reasoning_content: reasoning.text || null };
    return [{ role: "user", content: this.question }, reply];
  }

  /**
   * Answer, race or continue, and return the state in which that ended.
   * `fields` holds the settings and the earlier messages, and `model` is an entry of /v1/models.
   */
  async write(fields, model, signal, onStep, onReading) {
    const ask = async (answer, messages, more) => {
      const request = { ...fields, ...more, model: model.id, messages: [...fields.messages, ...messages] };
      let previous = null;
      for await (const event of api.steps(request, signal, onReading)) {
        answer.add(stepOf(event, previous));
        previous = event;
        onStep(answer);
      }
      return previous?.choices[0].finish_reason === "length" ? "length" : "done";
    };
    this.model = model.id;
    if (!this.kept.isEmpty) return this.#continue(ask, model);
    const messages = [{ role: "user", content: this.question }];
    return this.plain ? this.#race(ask, messages, fields) : ask(this.answer, messages);
  }

  #continue(ask, model) {
    [this.answer, this.plain] = [this.kept, null];
    const [question, reply] = this.messages;
    const openThought = (model.thinking_opens_with ?? "<think>\n") + reply.reasoning_content;
    const begun = reply.content ? reply : { role: "assistant", content: openThought };
    return ask(this.answer, [question, begun], { continue_final_message: true });
  }

  /** The two run in turn, so that each has the machine to itself. */
  async #race(ask, messages, fields) {
    const [seed] = crypto.getRandomValues(new Uint32Array(1));
    // With a salt of its own, neither run can look up an earlier answer.
    const lane = (drafters) => ({ drafters, seed, cache_salt: `${fields.cache_salt} ${seed} ${drafters}` });
    const { plain, answer } = this;
    await ask(plain, messages, lane("none"));
    const state = await ask(answer, messages, lane("auto"));
    this.verdict = {
      equal: plain.reasoning.text === answer.reasoning.text && plain.content.text === answer.content.text,
      plainSpeed: plain.figures.speed || 0,
      speed: answer.figures.speed || 0,
    };
    return state;
  }
}
