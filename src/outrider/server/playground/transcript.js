// The conversation that is on screen, and what the user can do with its turns.
import * as answering from "./answering.js";
import { Conversation } from "./chat/conversation.js";
import { imagesOf } from "./chat/images.js";
import { Turn } from "./chat/turn.js";
import * as connection from "./connection.js";
import * as settings from "./settings.js";
import * as edits from "./storage/edits.js";
import * as library from "./storage/library.js";
import { arrange, byId, focusPrompt } from "./view/dom.js";
import * as inspector from "./view/inspector.js";
import * as notices from "./view/notices.js";
import { replay } from "./view/race.js";
import * as scroll from "./view/scroll.js";
import { TurnView } from "./view/turn.js";

const DAMAGED = "Part of this conversation is damaged or from a newer Outrider, and is not shown. Export JSON includes it.";
const TICK = 500; // milliseconds between two updates of what a running turn is waiting for

const actions = { revise, retry, resume, showVersion, edits, editSystemPrompt: settings.editSystemPrompt };
const mayAsk = () => !conversation.running && settings.check();
const viewOf = (turn) => views.find((view) => view.turn === turn);

export let conversation = new Conversation();
let views = []; // a TurnView for each turn of the path

export function show(wanted) {
  conversation = wanted;
  library.keepOnly(conversation);
  update();
  scroll.follow();
  notices.clear("damage");
  if (conversation.unreadable.size) notices.show("damage", DAMAGED);
}

/** Return whether the question was taken. */
export function ask(question, racing) {
  if (!mayAsk()) return false;
  const turn = new Turn(question, racing);
  conversation.add(turn);
  run(turn);
  return true;
}

export function stop() {
  conversation.running?.abort();
}

export function closeEdits() {
  for (const view of views) view.question.closeEdit();
}

/** Ask a turn's question again, maybe changed, as a new version. */
async function revise(old, question) {
  if (!mayAsk()) return;
  viewOf(old).question.closeEdit();
  const [owner, turn] = [conversation, new Turn(question, Boolean(old.plain))];
  conversation.add(turn, old.parent);
  await run(turn);
  // A regeneration that is stopped before its first word gives way to the answer that was there.
  const summaryOf = (asked) => JSON.stringify([asked.text, imagesOf(asked).map(({ id }) => id)]);
  const isCancelled = turn.state === "stopped" && turn.kept.isEmpty && summaryOf(question) === summaryOf(old.question);
  if (isCancelled && owner === conversation) showVersion(old);
}

/** Ask an unanswered question again. If the conversation has gone on since, ask it at the end. */
function retry(turn) {
  if (turn === views.at(-1).turn) resume(turn);
  else ask(turn.question, Boolean(turn.plain));
}

function resume(turn) {
  if (mayAsk()) run(turn);
}

/** Return the version's view. */
function showVersion(turn) {
  conversation.show(turn);
  library.save(conversation);
  update();
  return viewOf(turn);
}

async function run(turn) {
  const owner = conversation;
  const answered = answering.run(owner, turn, (answer) => {
    const view = viewOf(turn);
    view?.update();
    if (view && answer) inspector.follow(view.answers.find((each) => each.answer === answer));
  });
  inspector.release();
  update();
  scroll.follow();
  focusPrompt();
  await answered;
  if (owner !== conversation) return;
  update();
  inspector.settle(keptAnswer());
  const view = viewOf(turn);
  await view?.update();
  if (view && turn.plain && turn.verdict && !matchMedia("(prefers-reduced-motion)").matches) replay(view.answers);
}

/** Make the page match the conversation. A turn that stays keeps its view, and so an open edit. */
function update() {
  views = conversation.path.map((turn) => viewOf(turn) ?? new TurnView(turn, actions));
  arrange(byId("turns"), views.map(({ view }) => view));
  for (const view of views) {
    view.question.showVersions(conversation.versionsOf(view.turn));
    view.update();
  }
  byId("welcome").hidden = views.length > 0;
  document.title = conversation.title ? `${conversation.title} · Outrider` : "Outrider";
  showRunning(Boolean(conversation.running));
  inspector.refresh(keptAnswer());
}

function showRunning(isRunning) {
  const hadFocus = document.activeElement === byId("stop");
  document.body.classList.toggle("running", isRunning);
  byId("race").disabled = byId("send").hidden = isRunning;
  byId("stop").hidden = !isRunning;
  if (hadFocus && !isRunning) focusPrompt();
}

/** The AnswerView of the last turn that has an answer. */
function keptAnswer() {
  const last = views.findLast((view) => view.turn.kept.steps.length);
  return last?.answers.find((each) => each.answer === last.turn.kept);
}

library.events.addEventListener("changed", ({ detail: id }) => id === conversation.id && update());
byId("model").addEventListener("change", update); // another model may be able to continue
connection.events.addEventListener("connected", () => {
  for (const answer of views.flatMap((view) => view.answers)) answer.retryParsing();
  update();
});
setInterval(() => views.forEach((view) => view.turn.state === "running" && view.update()), TICK);
