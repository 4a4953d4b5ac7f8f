// Running a turn: its answer is written and saved, whether or not its conversation is on screen.
import { Writer } from "./chat/writer.js";
import * as connection from "./connection.js";
import * as settings from "./settings.js";
import * as library from "./storage/library.js";

const SAVING = 1000; // milliseconds between two saves of an answer that is being written

/** Write or continue the turn's answer. `onProgress` is given the answer if that has grown. */
export async function run(conversation, turn, onProgress) {
  const { path } = conversation;
  const [fields, earlier] = [settings.fields(), path.slice(0, path.indexOf(turn))];
  const controller = (conversation.running = new AbortController());
  const { signal } = controller;
  Object.assign(turn, { state: "running", problem: null, progress: { lastStep: performance.now() } });
  keepSaving(conversation, turn, signal);
  onProgress(null);
  let model = null;
  try {
    model = await connection.chosenModel(signal);
    turn.progress.isLoading = !model.loaded;
    turn.state = await new Writer(turn, model, signal, onProgress).write(fields, earlier);
    connection.check();
  } catch (problem) {
    turn.state = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) report(problem, turn, model);
  }
  controller.abort(); // ends the saving, and a stream that failed on our side
  conversation.running = turn.progress = null;
  library.save(conversation, turn);
}

async function keepSaving(conversation, turn, signal) {
  while (!signal.aborted) {
    await library.save(conversation, turn);
    await new Promise((wake) => setTimeout(wake, SAVING));
  }
}

function report(problem, turn, model) {
  turn.problem = { message: problem.message, culprit: problem.culprit ?? null, model: model?.id ?? null };
  if (problem.kind === "key" || problem.kind === "connection") connection.report(problem);
  else connection.check(); // its models may have changed
}
