// A turn on the page: the question, the answer or the race's two, how it ended, and its buttons.
import { AnswerView } from "./answer.js";
import { button, copyButton, counted, element, sendOnEnter, setText } from "./dom.js";
import { lanes, verdict } from "./race.js";

const SILENCE = 5; // seconds without a step, after which the page says so
const UNFINISHED = {
  length: "Cut off at the limit of tokens.",
  stopped: "Stopped.",
  failed: "The answer broke off.",
  interrupted: "The page was closed before the answer ended.",
};

export class TurnView {
  #asked = element("div", "asked");
  #body = element("div");
  #status = element("span", "status");
  #buttons = element("span", "buttons");
  view = element("article", "turn", this.#asked, this.#body, element("div", "ending", this.#status, this.#buttons));
  answers = []; // AnswerViews
  #built = ""; // what the body was built for

  /** `actions` has `resend(turn, question)`, `resume(turn)` and `onEdit()`. */
  constructor(turn, actions) {
    this.turn = turn;
    this.actions = actions;
    this.#status.role = "status";
    this.#showQuestion();
  }

  update() {
    const { plain, answer, state } = this.turn;
    const layout = JSON.stringify([Boolean(plain), this.turn.verdict]);
    if (this.#built !== layout) this.#build([plain, answer].filter(Boolean));
    this.#built = layout;
    if (this.view.dataset.state !== state) this.#showEnding();
    this.view.dataset.state = state;
    return Promise.all(this.answers.map((each) => each.update(state === "running")));
  }

  /** Say what a running turn waits for. `silence` is the seconds since its last step. */
  showProgress(silence, isLoading, reading) {
    if (reading?.processed) {
      const [read, total] = [reading.processed, reading.total].map((count) => count.toLocaleString("en"));
      return setText(this.#status, `Reading ${read} of ${total} tokens…`);
    }
    const { plain, answer, kept } = this.turn;
    const racing = plain && (answer.steps.length ? "Racing, with guesses…" : "Racing, without guesses first…");
    const waiting = isLoading ? "Loading the model…" : "Waiting for the server…";
    const seconds = silence >= SILENCE ? ` ${Math.floor(silence)} s` : "";
    setText(this.#status, seconds || !kept.steps.length ? waiting + seconds : racing || "Writing…");
  }

  edit() {
    const text = this.#asked.querySelector("textarea") ?? element("textarea", "", this.turn.question);
    const send = () => text.value.trim() && this.actions.resend(this.turn, text.value);
    const buttons = [button("Cancel", () => this.#showQuestion()), button("Send again", send, "main when-idle")];
    if (!text.isConnected) {
      text.ariaLabel = "Edit the question";
      text.oninput = this.actions.onEdit;
      sendOnEnter(text, send);
      this.#asked.replaceChildren(element("div", "editor", text, element("div", "buttons", ...buttons)));
    }
    text.focus();
    this.#asked.scrollIntoView({ block: "nearest" });
  }

  #showQuestion() {
    const edit = button("Edit", () => this.edit(), "quiet when-idle");
    this.#asked.replaceChildren(edit, element("div", "question", this.turn.question));
  }

  #build(answers) {
    const known = (answer) => this.answers.find((view) => view.answer === answer);
    this.answers = answers.map((answer) => known(answer) ?? new AnswerView(answer));
    const body = this.turn.plain ? lanes(this.answers) : this.answers[0].view;
    this.#body.replaceChildren(body, this.turn.verdict ? verdict(this.turn.verdict, this.answers) : "");
  }

  #showEnding() {
    const { turn, actions } = this;
    if (turn.state === "running") return this.#buttons.replaceChildren();
    const isUnanswered = turn.kept.isEmpty && turn.state !== "done";
    const canContinue = turn.state in UNFINISHED && !isUnanswered;
    const unanswered = "Not answered, and left out of the chat.";
    setText(this.#status, isUnanswered ? unanswered : (UNFINISHED[turn.state] ?? this.#figures));
    const again = () => actions.resend(turn, turn.question);
    this.#buttons.replaceChildren(
      canContinue ? button("Continue", () => actions.resume(turn), "when-idle if-last") : "",
      isUnanswered ? button("Try again", again, "when-idle") : button("Regenerate", again, "quiet when-idle if-last"),
      turn.kept.content.text && copyButton("Copy", () => turn.kept.content.text),
    );
  }

  get #figures() {
    const { tokens, figures, isEmpty } = this.turn.kept;
    if (isEmpty) return "The model ended its answer without a word.";
    const speed = figures.speed && `${figures.speed.toFixed(1)} tokens/s`;
    return [this.turn.model.split("/").at(-1), tokens && counted(tokens, "token"), speed].filter(Boolean).join(" · ");
  }
}
