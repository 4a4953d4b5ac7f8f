// The line below an answer: what it waits for or how it ended, who wrote it, and what can be done.
import { button, byId, copyButton, counted, element, setText } from "./dom.js";

const SILENCE = 5; // seconds without a step, after which the page says so
const UNFINISHED = {
  length: "Cut off at the limit of tokens.",
  stopped: "Stopped.",
  failed: "The answer broke off.",
  interrupted: "The page was closed before the answer ended.",
};

export class EndingView {
  #status = element("span", "status");
  #byline = element("span", "byline");
  #buttons = element("span", "buttons");
  view = element("div", "ending", this.#status, this.#byline, this.#buttons);
  #offered = null; // the names of the buttons that are shown

  /** `actions` has `revise(turn, question)`, `retry(turn)`, `resume(turn)`, `edit()` and `editSystemPrompt()`. */
  constructor(turn, actions) {
    const { revise, retry, resume, edit, editSystemPrompt } = actions;
    this.turn = turn;
    this.#status.role = "status";
    this.choices = {
      editSystemPrompt: button("Edit system prompt", editSystemPrompt, "if-last"),
      edit: button("Edit message", edit, "when-idle"),
      resume: button("Continue", () => resume(turn), "when-idle if-last"),
      retry: button("Try again", () => retry(turn), "when-idle"),
      regenerate: button("Regenerate", () => revise(turn, turn.question), "quiet when-idle"),
      copy: copyButton("Copy", () => turn.kept.content.text),
    };
  }

  update() {
    const { turn } = this;
    const isRunning = turn.status === "running" || turn.status === "elsewhere";
    setText(this.#status, isRunning ? progressOf(turn) : outcomeOf(turn));
    setText(this.#byline, isRunning ? "" : bylineOf(turn));
    const offered = isRunning ? [] : choicesFor(turn);
    if (String(offered) !== this.#offered) this.#buttons.replaceChildren(...offered.map((name) => this.choices[name]));
    this.#offered = String(offered);
  }
}

function progressOf({ progress, plain, answer, kept }) {
  if (!progress) return "Another tab is writing this…";
  const { lastStep, isLoading, reading } = progress;
  if (reading?.processed) {
    const [read, total] = [reading.processed, reading.total].map((count) => count.toLocaleString("en"));
    return `Reading ${read} of ${total} tokens…`;
  }
  const silence = (performance.now() - lastStep) / 1000;
  const waiting = isLoading ? "Loading the model…" : "Waiting for the server…";
  if (silence >= SILENCE) return `${waiting} ${Math.floor(silence)} s`;
  if (!kept.steps.length) return waiting;
  if (!plain) return "Writing…";
  return answer.steps.length ? "Racing, with guesses…" : "Racing, without guesses first…";
}

function outcomeOf({ status, kept, problem }) {
  if (status === "done") return kept.isEmpty ? "The model ended its answer without a word." : "";
  if (kept.isEmpty) return problem ? `Not answered. ${problem.message}` : "Not answered, and left out of the chat.";
  if (problem?.culprit === "answer") return problem.message;
  return [UNFINISHED[status], problem?.message].filter(Boolean).join(" ");
}

function bylineOf({ models, kept: { steps, tokens, figures, hasAllTokens } }) {
  if (!steps.length) return "";
  const authors = models.map((id) => id.split("/").at(-1)).join(", continued by ");
  const speed = figures.speed && `${figures.speed.toFixed(1)} tokens/s`;
  return [authors, hasAllTokens && counted(tokens, "token"), speed].filter(Boolean).join(" · ");
}

/** Name the buttons that can work. The same request to the same model would fail the same way. */
function choicesFor({ status, kept, problem }) {
  const culprit = problem?.model === byId("model").value ? problem.culprit : null;
  const isUnfinished = status in UNFINISHED;
  const isUnanswered = isUnfinished && kept.isEmpty;
  const isHopeless = culprit === "question" || culprit === "answer";
  const offered = {
    editSystemPrompt: culprit === "system",
    edit: culprit === "question",
    resume: isUnfinished && !isUnanswered && !isHopeless,
    retry: isUnanswered && !isHopeless,
    regenerate: !isUnanswered,
    copy: Boolean(kept.content.text),
  };
  return Object.keys(offered).filter((name) => offered[name]);
}
