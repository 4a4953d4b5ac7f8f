// The server's API, as any other client uses it. Every failure becomes a Problem in plain words.

const PATIENCE = 10_000; // milliseconds, for the calls that the server answers at once
const UNREACHABLE = "The server cannot be reached. Is it still running?";
const HUNG_UP = "The connection to the server was lost before the answer ended.";

let key = "";

export class Problem extends Error {
  /**
   * `kind` is "key", "connection", "refusal" or "overflow". An overflow has the `context` that the
   * server holds, and a refusal may have a `culprit`: "system", "question" or "answer". Its `param`
   * is the field of the request that the server blames.
   */
  constructor(kind, message, details = {}) {
    super(message);
    Object.assign(this, { kind }, details);
  }
}

export function useKey(text) {
  key = text.trim();
}

/** Return the models that can chat. */
export async function models(signal = AbortSignal.timeout(PATIENCE)) {
  const { data } = await jsonOf(await call("v1/models", undefined, signal));
  const chatting = data.filter(({ capabilities }) => !Array.isArray(capabilities) || capabilities.includes("completion"));
  if (!chatting.length) throw new Problem("refusal", "This server has no model that can chat.");
  return chatting;
}

export async function tokenize(fields, signal) {
  return jsonOf(await call("tokenize", fields, signal));
}

export async function markdown(text) {
  const response = await call("playground/markdown", { text }, AbortSignal.timeout(PATIENCE));
  return (await jsonOf(response)).blocks;
}

/** Have the server read a chat into its cache. */
export function readAhead(fields, signal) {
  return call("v1/chat/completions", { ...fields, max_tokens: 0 }, signal);
}

/** Yield the events of a chat completion that hold a step. `onReading` hears of a long prompt. */
export async function* steps(fields, signal, onReading) {
  const body = { ...fields, stream: true, return_progress: true, stream_options: { include_steps: true } };
  for await (const line of linesOf(await call("v1/chat/completions", body, signal))) {
    if (!line.startsWith("data:")) continue; // a blank line, or a comment that keeps it alive
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const event = await jsonOf(new Response(data));
    if (event.error) throw refusal(event.error);
    if (event.prompt_progress) onReading(event.prompt_progress);
    if (event.step) yield event;
  }
  throw new Problem("connection", HUNG_UP);
}

async function call(path, body, signal) {
  if (/[^ -~]/.test(key)) throw wrongKey(); // no header can hold it, and no server has it
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key}` };
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, options).catch(fail("connection", UNREACHABLE));
  if (response.ok) return response;
  if (response.status === 401) throw wrongKey();
  const refused = await response.json().catch(() => null);
  if (refused?.error?.message) throw refusal(refused.error);
  throw new Problem("connection", `The server is not working: it answered with status ${response.status}.`);
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(fail("connection", HUNG_UP));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}

function jsonOf(response) {
  return response.json().catch(fail("connection", "The server's answer could not be read."));
}

function fail(kind, message) {
  return () => Promise.reject(new Problem(kind, message));
}

function wrongKey() {
  return new Problem("key", key ? "That API key is wrong." : "This server needs an API key.");
}

function refusal({ message, code, param }) {
  if (code !== "context_length_exceeded") return new Problem("refusal", message, { param });
  const [opening, context] = message.match(/^This model's maximum context length is (\d+) tokens\. /) ?? [""];
  return new Problem("overflow", message.slice(opening.length), { context: Number(context) || null });
}
