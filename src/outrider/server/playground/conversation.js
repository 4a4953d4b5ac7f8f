// The conversation: its turns, the one that is running, and keeping them across a reload.
import * as store from "./chat/store.js";
import { Turn } from "./chat/turn.js";
import * as connection from "./connection.js";
import * as settings from "./settings.js";
import { byId } from "./view/dom.js";
import * as inspector from "./view/inspector.js";
import * as notices from "./view/notices.js";
import { replay } from "./view/race.js";
import * as scroll from "./view/scroll.js";
import { TurnView } from "./view/turn.js";

const UNREADABLE = "The saved conversation is damaged or from a newer Outrider. It was set aside, and this is a new one.";
const UNSAVED = "The browser's storage is full or switched off, so a reload will lose the latest turns.";

const actions = { resend, resume, onEdit: () => notices.clear("refusal") };
const mayAsk = () => !running && settings.check();

let views = []; // a TurnView for each turn
let running = null; // an AbortController, while an answer is being written
let savedAt = 0; // how much Markdown had been parsed when the turns were last stored

/** Return whether the question was taken. */
export function ask(question, racing) {
  if (!mayAsk()) return false;
  show([...views, new TurnView(new Turn(question, racing), actions)]);
  run();
  return true;
}

/** What the server would be sent with this question, or null if none could be sent now. */
export function fieldsWith(question) {
  if (running || !settings.areValid()) return null;
  return settings.fields([...views.flatMap((view) => view.turn.messages), { role: "user", content: question }]);
}

export function stop() {
  running?.abort();
}

export function clear() {
  if (!views.length) return;
  stop();
  const before = views;
  show([]);
  save();
  notices.clear("refusal");
  offerUndo("The conversation was cleared.", before);
}

export function restore() {
  const stored = store.load("turns", () => notices.show("unreadable", UNREADABLE)) ?? [];
  show(stored.map((turn) => new TurnView(Turn.from(turn), actions)));
  savedAt = parsedLength();
}

/** Ask a turn's question again, maybe changed. Later turns go, as they built on its answer. */
function resend(turn, question) {
  if (!mayAsk()) return;
  const before = views;
  const index = views.findIndex((view) => view.turn === turn);
  const kept = turn.kept.isEmpty ? views.toSpliced(index, 1) : views.slice(0, index);
  show([...kept, new TurnView(new Turn(question, Boolean(turn.plain)), actions)]);
  run();
  if (kept.length < before.length - 1) offerUndo("The turns after that question were removed.", before);
}

function resume(turn) {
  if (!mayAsk()) return;
  turn.state = "running";
  run();
}

/** Write the last turn's answer. */
async function run() {
  const view = views.at(-1);
  const { turn } = view;
  const fields = settings.fields(views.slice(0, -1).flatMap((each) => each.turn.messages));
  const { signal } = setRunning(new AbortController());
  let [lastStep, isLoading, reading] = [performance.now(), false, null];
  const showProgress = () => view.showProgress((performance.now() - lastStep) / 1000, isLoading, reading);
  const onReading = (progress) => {
    reading = progress;
    showProgress();
  };
  const onStep = (answer) => {
    [lastStep, isLoading, reading] = [performance.now(), false, null];
    view.update();
    showProgress();
    inspector.follow(view.answers.find((each) => each.answer === answer));
  };
  const clock = setInterval(showProgress, 500);
  notices.clear("refusal", "undo", "unreadable");
  inspector.release();
  view.update();
  showProgress();
  scroll.follow();
  save();
  try {
    const model = await connection.chosenModel(signal);
    isLoading = !model.loaded;
    turn.state = await turn.write(fields, model, signal, onStep, onReading);
    connection.check();
  } catch (problem) {
    turn.state = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) report(problem, view);
  }
  clearInterval(clock);
  running.abort(); // ends a stream that failed on our side
  setRunning(null);
  inspector.settle(keptAnswer());
  save();
  await refresh([view]);
  if (turn.plain && turn.verdict && !matchMedia("(prefers-reduced-motion)").matches) replay(view.answers);
}

function report(problem, view) {
  if (problem.kind === "key" || problem.kind === "connection") return connection.report(problem);
  const mends = view.turn.kept.isEmpty ? { "Edit message": () => view.edit() } : {};
  notices.show("refusal", problem.message, mends);
  connection.check(); // its models may have changed
}

function setRunning(controller) {
  const hadFocus = document.activeElement === byId("stop");
  running = controller;
  document.body.classList.toggle("running", Boolean(running));
  byId("race").disabled = byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (hadFocus) byId("send").focus();
  return running;
}

function show(wanted) {
  for (const { view } of views.filter((each) => !wanted.includes(each))) view.remove();
  wanted.forEach(({ view }, index) => {
    const present = byId("turns").children[index] ?? null;
    if (present !== view) byId("turns").insertBefore(view, present);
  });
  views = wanted;
  byId("welcome").hidden = views.length > 0;
  for (const view of views) view.update();
  inspector.reset();
  inspector.settle(keptAnswer());
  scroll.follow();
}

/** The AnswerView of the last turn that has an answer. */
function keptAnswer() {
  const last = views.findLast((view) => view.turn.kept.steps.length);
  return last?.answers.find((each) => each.answer === last.turn.kept);
}

/** Show what is new in these turns, and store any Markdown that was parsed for that. */
async function refresh(changed) {
  await Promise.all(changed.map((view) => view.update()));
  if (!running && parsedLength() !== savedAt) save();
}

function parsedLength() {
  const answers = views.flatMap((view) => view.answers.map((each) => each.answer));
  return answers.reduce((total, answer) => total + answer.reasoning.parsed + answer.content.parsed, 0);
}

function save() {
  savedAt = parsedLength();
  if (store.saveTurns(views.map((view) => view.turn))) notices.clear("storage");
  else notices.show("storage", UNSAVED);
}

function offerUndo(message, before) {
  const undo = () => {
    stop();
    show(before);
    save();
    notices.clear("undo");
  };
  notices.show("undo", message, { Undo: undo }, false);
}

connection.events.addEventListener("connected", () => refresh(views));
store.onChangeInOtherTab("turns", () => running || document.querySelector(".editor") || restore());
// A phone may close a hidden page with no further event.
for (const leaving of ["visibilitychange", "pagehide"]) addEventListener(leaving, () => running && save());
