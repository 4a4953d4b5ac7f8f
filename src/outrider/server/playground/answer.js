// Drawing an answer, its figures and a step's tree. A model's text is only ever set as text.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const colours = new Map();

export function colourOf(drafter) {
  if (!drafter) return "";
  if (!colours.has(drafter)) {
    colours.set(drafter, `by by${colours.size % 4}`);
    byId("legend").append(element("li", colours.get(drafter), shortName(drafter)));
  }
  return colours.get(drafter);
}

const shortName = (drafter) => drafter.replace(/:.*\//, ":");
const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵") || "end";
const count = (steps, measure) => steps.reduce((sum, step) => sum + measure(step), 0);

export class Answer {
  steps = [];
  view = element("div", "answer");
  #chosen = -1;

  constructor() {
    this.view.tabIndex = 0;
    this.view.setAttribute("role", "group");
    this.view.ariaLabel = "Answer. The arrow keys move through its steps.";
    this.view.onkeydown = (event) => {
      const moves = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };
      if (!(event.key in moves) || !this.steps.length) return;
      event.preventDefault();
      this.#choose(Math.max(0, Math.min(this.steps.length - 1, this.#chosen + moves[event.key])));
    };
  }

  get text() {
    return this.steps.flatMap((step) => step.pieces.map((piece) => piece.text)).join("");
  }

  // As everywhere in Outrider, speed is of the tokens after the first.
  get speed() {
    const seconds = this.steps.at(-1).seconds - this.steps[0].seconds;
    return count(this.steps.slice(1), (step) => step.pieces.length) / seconds;
  }

  add(step) {
    const index = this.steps.push(step) - 1;
    const pieces = step.pieces.map((piece) => element("span", colourOf(piece.drafter), piece.text));
    this.view.appendChild(element("span", "step", ...pieces)).onclick = () => this.#choose(index);
    if (index === 0) return;
    const drafted = count(this.steps, (each) => each.tree.length);
    const accepted = count(this.steps, (each) => each.tree.filter((node) => node.accepted).length);
    byId("speed").textContent = this.speed.toFixed(1);
    byId("stride").textContent = (1 + accepted / index).toFixed(2);
    byId("acceptance").textContent = drafted ? `${Math.round((100 * accepted) / drafted)}%` : "–";
  }

  #choose(index) {
    this.#chosen = index;
    document.querySelector(".step[aria-current]")?.removeAttribute("aria-current");
    this.view.children[index].ariaCurrent = "true";
    const { tree, pieces } = this.steps[index];
    const root = element("ul");
    const lists = [];
    for (const node of tree) {
      const verdict = node.accepted ? "accepted" : "rejected";
      const token = element("code", colourOf(node.drafter), visible(node.text));
      const about = element("small", "", ` ${Math.round(100 * node.chance)}% likely, ${verdict}`);
      token.title = node.drafter;
      lists.push(element("ul"));
      (lists[node.parent] ?? root).append(element("li", verdict, token, about, lists.at(-1)));
    }
    const checked = `Step ${index + 1} checked ${tree.length} guess${tree.length === 1 ? "" : "es"}.`;
    const wrote = element("code", "", visible(pieces.map((piece) => piece.text).join("")));
    byId("tree").replaceChildren(element("p", "hint", checked), root, element("p", "", "It wrote ", wrote));
  }
}
