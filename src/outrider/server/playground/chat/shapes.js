// The stored formats. Each is a function that says whether a value has that shape.

const text = (value) => typeof value === "string";
const flag = (value) => typeof value === "boolean";
const number = Number.isFinite;
const optional = (shape) => (value) => value === null || value === undefined || shape(value);
const list = (shape) => (value) => Array.isArray(value) && value.every(shape);
const record = (fields) => (value) => Object.entries(fields).every(([name, shape]) => shape(value[name]));

const markdownText = record({ text, at: number, syntax: optional(text) });
const markdownElement = (value) => text(value.tag) && list(markdownNode)(value.children);
const markdownNode = (value) => ("tag" in value ? markdownElement(value) : markdownText(value));
const markdown = record({ parsed: number, blocks: list((block) => number(block.at) && markdownElement(block)) });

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
const answer = record({ steps: list(step), markdown: record({ reasoning: markdown, content: markdown }) });
const turn = record({
  question: text,
  answer,
  plain: optional(answer),
  verdict: optional(record({ equal: flag, plainSpeed: number, speed: number })),
  model: text,
  state: text,
});

export const SHAPES = {
  turns: list(turn),
  settings: (value) => Object.values(value).every(text),
  model: text,
  draft: text,
  key: text,
  salt: (value) => text(value) && /^[0-9a-f]{32}$/.test(value),
};
