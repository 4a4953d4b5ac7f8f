// From the server's parsed Markdown to elements. Only the tags and links listed here can be made.
import { copyButton, element } from "./dom.js";
import { mathElement } from "./formula.js";
import { colourOf } from "./legend.js";

const TAGS = new Set(
  "p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr br table thead tbody tr th td em strong s code a".split(" "),
);
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;

const shown = new WeakMap(); // for each element made here: { node, signature, inside }

/** Make `parent` show the blocks. What has not changed stays, and with it the reader's selection. */
export function showBlocks(parent, passage) {
  showNodes(parent, passage.blocks, passage, null);
}

/** Return a span for each token in `text`, which stands at `start` in the passage. */
export function tokenSpans(passage, text, start) {
  return passage.split(text, start).map(({ text, step, drafter }) => {
    const span = element("span", colourOf(drafter), text);
    if (step !== undefined) span.dataset.step = step;
    return span;
  });
}

function showNodes(parent, nodes, passage, blockStart) {
  const views = [...parent.children];
  nodes.forEach((node, index) => {
    let view = views[index];
    if (shown.get(view)?.node === node) return;
    const start = blockStart ?? node.at;
    const signature = JSON.stringify([start, { ...node, children: null }]);
    if (shown.get(view)?.signature !== signature) {
      const [made, inside] = node.tag ? emptyElement(node) : [textElement(node, passage, start)];
      shown.set(made, { signature, inside });
      view ? view.replaceWith(made) : parent.append(made);
      view = made;
    }
    shown.get(view).node = node;
    if (node.tag) showNodes(shown.get(view).inside, node.children, passage, start);
  });
  for (const view of views.slice(nodes.length)) view.remove();
}

function textElement({ text, at, syntax, mathml }, passage, blockStart) {
  const tokens = tokenSpans(passage, text, blockStart + at);
  return mathml ? formulaElement(mathml, text, tokens) : element("span", syntax && `syntax-${syntax}`, ...tokens);
}

/** A formula's symbols are not its tokens, so the tokens become a strip of colours below it. */
function formulaElement(mathml, latex, tokens) {
  for (const token of tokens) {
    token.style.flexGrow = token.textContent.length;
    token.title = token.textContent;
    token.replaceChildren();
  }
  const typeset = element("span", "typeset", mathElement(mathml), element("span", "strip", ...tokens));
  const formula = element("span", mathml.attributes.display === "block" ? "formula displayed" : "formula", typeset);
  formula.title = latex;
  return formula;
}

/** Return the element, and the part of it that holds the node's children. */
function emptyElement({ tag, href, number, align, language }) {
  if (tag === "pre") {
    const code = element("code");
    const caption = element("figcaption", "", language ?? "", copyButton("Copy code", () => code.textContent));
    return [element("figure", "", caption, element("pre", "", code)), code];
  }
  const made = element(TAGS.has(tag) ? tag : "span");
  if (tag === "a" && SAFE_LINK.test(href)) {
    Object.assign(made, { href, title: href, target: "_blank", rel: "noreferrer" });
  }
  if (number !== undefined) made.value = number;
  if (align) made.style.textAlign = align;
  return [tag === "table" ? element("div", "table", made) : made, made];
}
