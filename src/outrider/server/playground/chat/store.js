// What the browser keeps between visits. Its storage may be full, damaged or switched off.
import { SHAPES } from "./shapes.js";

const VERSION = 1;
const keyOf = (name) => `outrider.${name}`;
// The API key lasts only as long as its tab.
const areaOf = (name) => (name === "key" ? sessionStorage : localStorage);

/** Return what is stored, or null. What cannot be read is set aside, and `onUnreadable` is told. */
export function load(name, onUnreadable = () => {}) {
  const text = attempt(() => areaOf(name).getItem(keyOf(name)));
  if (!text) return null;
  const stored = attempt(() => JSON.parse(text));
  if (stored?.version === VERSION && attempt(() => SHAPES[name](stored.value))) return stored.value;
  attempt(() => {
    areaOf(name).removeItem(keyOf(name));
    areaOf(name).setItem(`${keyOf(name)}.unreadable`, text);
  });
  onUnreadable();
  return null;
}

/** Return whether it was stored. */
export function save(name, value) {
  const text = JSON.stringify({ version: VERSION, value });
  return attempt(() => areaOf(name).setItem(keyOf(name), text)) !== null;
}

/** If the turns do not fit, the oldest give up their trees, and then their single steps. */
export function saveTurns(turns) {
  const stored = JSON.parse(JSON.stringify(turns));
  for (const shrink of [withoutTrees, asOneStep]) {
    // Each try takes a while, so half of the turns that are still whole shrink at once.
    for (let whole = stored; whole.length; ) {
      if (save("turns", stored)) return true;
      const half = Math.ceil(whole.length / 2);
      const answers = whole.slice(0, half).flatMap((turn) => [turn.answer, turn.plain]);
      for (const answer of answers.filter(Boolean)) answer.steps = shrink(answer.steps);
      whole = whole.slice(half);
    }
  }
  return save("turns", stored);
}

export function onChangeInOtherTab(name, listener) {
  addEventListener("storage", (event) => event.key === keyOf(name) && listener());
}

function withoutTrees(steps) {
  return steps.map((step) => ({ ...step, tree: null }));
}

function asOneStep(steps) {
  const joined = (name) => steps.map((step) => step[name]).join("");
  const [reasoning, content] = [joined("reasoning"), joined("content")];
  return [{ seconds: null, reasoning, content, pieces: [], checked: 0, tree: null }];
}

function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}
