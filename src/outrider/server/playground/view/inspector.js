// The panel with an answer's figures and one step's tree. It follows a running answer, until the
// reader chooses a step.
import { acceptedIn } from "../chat/answer.js";
import { byId, counted, setText } from "./dom.js";
import * as scroll from "./scroll.js";
import { drawTree } from "./tree.js";

const PACE = 400; // milliseconds for which a running answer's tree stays, so that it can be seen
const HINT = "Each step's tree of guesses appears here. Click any word of an answer to see its step.";

let shown = null; // { view, index }, where the view is an AnswerView
let isChosen = false;
let drawnAt = 0;

/** Turns have come or gone. If the answer that was shown is among the gone, show `latest` instead. */
export function refresh(latest) {
  if (shown?.view.view.isConnected) return showPosition();
  reset();
  settle(latest);
}

function reset() {
  shown?.view.mark(null);
  [shown, isChosen] = [null, false];
  byId("inspector").dataset.state = "empty";
  byId("tree").replaceChildren();
  setText(byId("step-title"), "One step");
  setText(byId("step-summary"), HINT);
  showFigures({});
}

/** Go back to following, as a new answer begins. */
export function release() {
  isChosen = false;
}

export function follow(view) {
  if (isChosen) return shown.view === view && showPosition();
  if (performance.now() - drawnAt < PACE) return;
  drawnAt = performance.now();
  show(view, view.answer.steps.length - 1, "following");
}

/** An answer has ended. Show its best step, unless the reader is looking at another. */
export function settle(view) {
  if (isChosen) showPosition();
  else if (view?.answer.steps.length) show(view, view.answer.bestStep, "settled");
}

export function choose(view, index) {
  isChosen = true;
  scroll.hold();
  setFolded(false);
  show(view, Math.max(0, Math.min(view.answer.steps.length - 1, index)), "chosen");
  view.revealMarked();
}

function show(view, index, state) {
  shown?.view.mark(null);
  shown = { view, index };
  if (state !== "following") view.mark(index);
  const { steps } = view.answer;
  const before = steps[index - 1]?.pieces.at(-1)?.label;
  byId("inspector").dataset.state = state;
  byId("step-summary").ariaLive = state === "chosen" ? "polite" : "off";
  setText(byId("step-summary"), summaryOf(steps[index]));
  byId("tree").replaceChildren(...(steps[index].tree ? drawTree(steps[index], before) : []));
  byId("step-body").scrollTo(0, 0);
  showPosition();
}

function showPosition() {
  const { steps, figures } = shown.view.answer;
  setText(byId("step-title"), `Step ${shown.index + 1} of ${steps.length}`);
  Object.assign(byId("step"), { max: steps.length - 1, value: shown.index });
  showFigures(figures);
}

function showFigures({ speed, stride, acceptance }) {
  const written = (value, digits, unit = "") => (Number.isFinite(value) ? value.toFixed(digits) + unit : "–");
  setText(byId("speed"), written(speed, 1));
  setText(byId("stride"), written(stride, 2));
  setText(byId("acceptance"), written(100 * acceptance, 0, "%"));
}

function summaryOf(step) {
  if (!step.tree) return "This tree was dropped, as the browser's storage could not keep it.";
  const wrote = counted(step.pieces.length, "token");
  if (!step.checked) return `It checked no guesses, and wrote ${wrote}.`;
  const hidden = step.checked - step.tree.length;
  const left = hidden ? ` Not shown: ${hidden} from other requests' text.` : "";
  return `It accepted ${acceptedIn(step)} of ${counted(step.checked, "guess", "guesses")}, and wrote ${wrote}.${left}`;
}

function setFolded(isFolded) {
  byId("inspector").classList.toggle("folded", isFolded);
  byId("fold").ariaExpanded = String(!isFolded);
  setText(byId("fold"), isFolded ? "Show" : "Hide");
}

byId("step").oninput = () => choose(shown.view, byId("step").valueAsNumber);
byId("previous").onclick = () => choose(shown.view, shown.index - 1);
byId("next").onclick = () => choose(shown.view, shown.index + 1);
byId("fold").onclick = () => setFolded(byId("fold").ariaExpanded === "true");
