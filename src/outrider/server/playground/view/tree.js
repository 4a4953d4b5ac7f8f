// A step's tree, drawn from left to right. Each depth is a column, and the columns wrap like words,
// so that a tree of any depth fits any width. What the step wrote runs along the top.
import { element } from "./dom.js";
import { colourOf, shortName } from "./legend.js";

const SVG = "http://www.w3.org/2000/svg";
const SIGNS = { " ": "·", "\n": "↵", "\t": "→" };

/** `before` is the label of the last token before the step, if that is not the prompt's. */
export function drawTree(step, before) {
  const columns = [];
  const place = (node, depth, parentRow) => {
    const column = (columns[depth] ??= []);
    const row = Math.max(parentRow, (column.at(-1)?.row ?? -1) + 1);
    column.push({ node, row, parentRow });
    for (const child of node.children) place(child, depth + 1, row);
  };
  place(rootOf(step, before), 0, 0);
  return columns.map(drawColumn);
}

/** Link the guesses up, and hang the model's own token on the last one that was accepted. */
function rootOf({ tree, pieces }, before) {
  const root = { kind: "root", label: before ?? "prompt", children: [] };
  const nodes = tree.map((guess) => ({ ...guess, kind: guess.accepted ? "accepted" : "rejected", children: [] }));
  for (const node of nodes) (nodes[node.parent] ?? root).children.push(node);
  for (const { children } of [root, ...nodes]) {
    children.sort((a, b) => b.accepted - a.accepted || b.percent - a.percent);
  }
  const last = nodes.findLast((node) => node.accepted) ?? root;
  const own = pieces.at(-1);
  if (own && !own.drafter) last.children.unshift({ kind: "own", label: own.label, children: [] });
  return root;
}

function drawColumn(cells, depth) {
  const rows = cells.at(-1).row + 1;
  const tokens = element("div", "tokens", ...cells.map(drawToken));
  tokens.style.gridTemplateRows = `repeat(${rows}, 1fr)`;
  return element("div", "column", depth ? element("div", "edges", drawEdges(cells, rows)) : "", tokens);
}

function drawToken({ node: { kind, label, drafter, percent }, row }) {
  const token = element("span", `token ${kind} ${colourOf(drafter)}`, element("code", "", visible(label)));
  if (drafter) token.append(element("small", "", `${percent}%`));
  const guessed = drafter && `${shortName(drafter)} guessed it, ${percent}% likely. It was ${kind}.`;
  token.title = guessed || (kind === "own" ? "The model's own token." : "The token before this step.");
  token.role = "img";
  token.ariaLabel = `${label}: ${token.title}`;
  token.style.gridRow = row + 1;
  return token;
}

/** The picture is one unit wide and one unit high for each row, and is stretched to fit. */
function drawEdges(cells, rows) {
  const picture = document.createElementNS(SVG, "svg");
  picture.setAttribute("viewBox", `0 0 1 ${rows}`);
  picture.setAttribute("preserveAspectRatio", "none");
  for (const { node, row, parentRow } of cells.toReversed()) {
    const [from, to] = [parentRow + 0.5, row + 0.5];
    const edge = picture.appendChild(document.createElementNS(SVG, "path"));
    edge.setAttribute("d", `M 0 ${from} C 0.8 ${from}, 0.2 ${to}, 1 ${to}`);
    edge.setAttribute("class", `to-${node.kind}`);
  }
  return picture;
}

/** Give every character a sign that can be seen, and write a long run of one as a count. */
function visible(label) {
  const signOf = (letter) => SIGNS[letter] ?? `\\u{${letter.codePointAt(0).toString(16)}}`;
  const shortened = label.replace(/([^\w])\1{4,}/gu, (run, letter) => `${letter}×${[...run].length}`);
  return shortened.replace(/[\p{C}\p{Z}]/gu, signOf) || "∅";
}
