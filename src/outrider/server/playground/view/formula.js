// From the server's MathML, in plain data, to elements. Only what is listed here can be made.

const MATHML = "http://www.w3.org/1998/Math/MathML";
const TAGS = new Set(
  `math mrow mi mn mo mtext mspace mfrac msqrt mroot msub msup msubsup munder mover munderover
  mmultiscripts mprescripts mtable mtr mtd mpadded mphantom mstyle menclose`.split(/\s+/),
);
const ATTRIBUTES = new Set(
  `display displaystyle scriptlevel mathvariant form stretchy symmetric largeop movablelimits minsize
  maxsize lspace rspace accent accentunder linethickness width height depth voffset columnspan
  notation`.split(/\s+/),
);
const STYLES = /^(text-align|justify-items|padding|border|font|math)/; // the layout of tables and fonts

export function mathElement({ tag, attributes, children }) {
  const made = document.createElementNS(MATHML, TAGS.has(tag) ? tag : "mrow");
  for (const [name, value] of Object.entries(attributes)) {
    if (ATTRIBUTES.has(name)) made.setAttribute(name, value);
  }
  for (const declaration of attributes.style?.split(";") ?? []) {
    const [name, value] = declaration.split(":").map((part) => part.trim());
    if (STYLES.test(name)) made.style.setProperty(name, value);
  }
  made.append(...children.map((child) => child.text ?? mathElement(child)));
  return made;
}
