// The stored formats. Each is a function that says whether a value has that shape.

/** Of each record in the database, and of an export. Version 1 is in `migration.js`. */
export const VERSION = 2;

const text = (value) => typeof value === "string";
const flag = (value) => typeof value === "boolean";
const number = Number.isFinite;
const optional = (shape) => (value) => value === null || value === undefined || shape(value);
const list = (shape) => (value) => Array.isArray(value) && value.every(shape);
const isObject = (value) => typeof value === "object" && value !== null;
const record = (fields) => (value) => {
  return isObject(value) && Object.entries(fields).every(([name, shape]) => shape(value[name]));
};
const versioned = (fields) => record({ version: (value) => value === VERSION, ...fields });

const guess = record({ label: text, drafter: text, percent: number, accepted: flag });
const followsParent = ({ parent }, index) => Number.isInteger(parent) && parent >= -1 && parent < index;
const step = record({
  seconds: optional(number),
  reasoning: text,
  content: text,
  pieces: list(record({ text, label: text, drafter: optional(text) })),
  checked: number,
  tree: optional((nodes) => list(guess)(nodes) && nodes.every(followsParent)),
});
const texts = record({ reasoning: text, content: text });
const verdict = record({ equal: flag, plainSpeed: number, speed: number });

// In IndexedDB. A field that is added later should be optional, so that stored turns still fit.
export const isHeader = versioned({ title: text, updated: number, last: optional(text) });
export const isImage = versioned({ id: text, name: text, url: (url) => text(url) && url.startsWith("data:image/") });
export const isSteps = versioned({ answer: list(step), plain: optional(list(step)) });
export const isTurn = versioned({
  id: text,
  parent: optional(text),
  created: number,
  saved: number,
  question: record({ text, images: optional(list(record({ id: text, name: text }))) }),
  answer: texts,
  plain: optional(texts),
  verdict: optional(verdict),
  models: list(text),
  state: text,
  problem: optional(record({ message: text, culprit: optional(text), model: optional(text) })),
  leftOut: number,
});

export const isTurnOfVersion1 = record({
  question: text,
  answer: record({ steps: list(step) }),
  plain: optional(record({ steps: list(step) })),
  verdict: optional(verdict),
  model: text,
  state: text,
});

// In local storage, by name.
export const LOCAL_VALUES = {
  settings: (value) => isObject(value) && Object.values(value).every(text),
  unsaved: record({ id: text, title: text, record: isTurn, steps: optional(isSteps) }),
  model: text,
  draft: text,
  edit: text,
  key: text,
  salt: (value) => text(value) && /^[0-9a-f]{32}$/.test(value),
};
