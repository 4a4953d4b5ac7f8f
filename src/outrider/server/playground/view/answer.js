// An answer on the page: its folded thinking, its content, and the step that is marked in them.
import { element, setText } from "./dom.js";
import * as inspector from "./inspector.js";
import { PassageView } from "./passage.js";

const MOVES = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

export class AnswerView {
  #summary = element("summary");
  #thinking = element("details", "thinking", this.#summary);
  #passages;
  #readerHasFolded = false; // or unfolded; after that, the thinking is left as it is
  #marked = null;

  constructor(answer) {
    this.answer = answer;
    this.#passages = [answer.reasoning, answer.content].map((passage) => {
      return new PassageView(passage, () => this.mark(this.#marked));
    });
    this.#thinking.append(this.#passages[0].view);
    this.#summary.onclick = () => (this.#readerHasFolded = true);
    this.view = element("div", "answer", this.#thinking, this.#passages[1].view);
    this.view.tabIndex = 0;
    this.view.role = "group";
    this.view.ariaLabel = "Answer. The arrow keys move through its steps.";
    this.view.onclick = ({ target }) => {
      const isSelecting = !getSelection().isCollapsed;
      if (target.dataset.step && !isSelecting) inspector.choose(this, Number(target.dataset.step));
    };
    this.view.onkeydown = (event) => {
      const isShortcut = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
      if (!(event.key in MOVES) || isShortcut || !answer.steps.length) return;
      event.preventDefault();
      inspector.choose(this, (this.#marked ?? -1) + MOVES[event.key]);
    };
  }

  update(isRunning) {
    const { reasoning, content } = this.answer;
    const isThinking = isRunning && !content.text;
    this.#thinking.hidden = !reasoning.text;
    if (!this.#readerHasFolded) this.#thinking.open = !content.text;
    const seconds = this.answer.steps.reduce((total, step) => total + (step.reasoning ? step.seconds : 0), 0);
    const thought = seconds >= 1 ? `Thought for ${Math.round(seconds)} s` : "Thoughts";
    setText(this.#summary, isThinking ? "Thinking…" : thought);
    return Promise.all(this.#passages.map((passage) => passage.update()));
  }

  retryParsing() {
    for (const passage of this.#passages) passage.retry();
  }

  /** Outline the text of this step, or of none. */
  mark(index) {
    if (index === null && this.#marked === null) return;
    this.#marked = index;
    for (const span of this.view.querySelectorAll(".chosen")) span.classList.remove("chosen");
    for (const span of this.view.querySelectorAll(`[data-step="${index}"]`)) span.classList.add("chosen");
  }

  revealMarked() {
    const span = this.view.querySelector(".chosen");
    if (this.#thinking.contains(span)) this.#readerHasFolded = this.#thinking.open = true;
    span?.scrollIntoView({ block: "nearest" });
  }

  /** Let the text appear again, at the speed at which it was written. */
  replay() {
    let elapsed = 0;
    const times = this.answer.steps.map((step) => (elapsed += 1000 * step.seconds));
    for (const animation of this.view.getAnimations({ subtree: true })) animation.cancel();
    for (const span of this.view.querySelectorAll("[data-step]")) {
      span.animate({ opacity: [0.15, 0.15] }, times[span.dataset.step]);
    }
  }
}
