// A turn on the page: the question, the answer or the race's two, and how it ended.
import { AnswerView } from "./answer.js";
import { element, setText } from "./dom.js";
import { EndingView } from "./ending.js";
import { QuestionView } from "./question.js";
import { lanes, verdict } from "./race.js";

export class TurnView {
  #leftOut = element("p", "left-out");
  #body = element("div");
  #ending;
  #verdict = null; // as it was shown, in JSON
  answers = []; // AnswerViews

  /** `actions` are those of QuestionView and EndingView. */
  constructor(turn, actions) {
    this.turn = turn;
    this.question = new QuestionView(turn, actions);
    this.#ending = new EndingView(turn, { ...actions, edit: () => this.question.edit() });
    this.view = element("article", "turn", this.question.view, this.#leftOut, this.#body, this.#ending.view);
  }

  /** The promise is kept once all the text is shown. */
  update() {
    const { leftOut, status, state, kept } = this.turn;
    const isRefused = state === "failed" && kept.isEmpty;
    const oldest = leftOut === 1 ? "turn is" : `${leftOut.toLocaleString("en")} turns are`;
    setText(this.#leftOut, leftOut && !isRefused ? `The context is full, so the oldest ${oldest} left out.` : "");
    this.#showAnswers();
    this.#ending.update();
    this.view.dataset.state = status;
    return Promise.all(this.answers.map((each) => each.update(state === "running" && status !== "interrupted")));
  }

  #showAnswers() {
    const { turn } = this;
    const [answers, judged] = [[turn.plain, turn.answer].filter(Boolean), JSON.stringify(turn.verdict)];
    const known = (answer) => this.answers.find((view) => view.answer === answer);
    if (answers.length === this.answers.length && answers.every(known) && judged === this.#verdict) return;
    this.answers = answers.map((answer) => known(answer) ?? new AnswerView(answer));
    this.#verdict = judged;
    const body = turn.plain ? lanes(this.answers) : this.answers[0].view;
    this.#body.replaceChildren(body, turn.verdict ? verdict(turn.verdict, this.answers) : "");
  }
}
