// The drafters' colours, and the legend that explains them.
import { byId, element } from "./dom.js";

const COLOURS = 6;
const MEANINGS = [
  [/^lookup/, "Guessed from text seen before"],
  [/^model/, "Guessed by a smaller model"],
  [/^(trained )?(mtp|eagle|medusa|dflash|assistant)/, "Guessed by a head trained for this model"],
  [/^/, "Guessed by this drafter"],
];
const OWN = ["token own", "not guessed", "The model's own token, which ends a step"];
const REJECTED = ["token rejected", "rejected", "A wrong guess"];

const colours = new Map(); // the number of each drafter's colour, by its name

/** Leave out a model's owner and options, but for `via`, by which one model can be two drafters. */
export function shortName(drafter) {
  const via = drafter.match(/via=(\w+)/)?.[1];
  return drafter.replace(/\(.*\)$/, "").replace(/:.*\//, ":") + (via ? ` via ${via}` : "");
}

/** Return the classes that colour a drafter's tokens, and list it in the legend. */
export function colourOf(drafter) {
  if (!drafter) return "";
  if (!colours.has(drafter)) {
    // Nearly every server has lookup, so it keeps the first colour.
    colours.set(drafter, drafter === "lookup" ? 0 : Math.max(0, ...colours.values()) + 1);
    showLegend();
  }
  return `by by${colours.get(drafter) % COLOURS}`;
}

export function showLegend() {
  const drafters = [...colours.keys()].map((name) => {
    const [, meaning] = MEANINGS.find(([pattern]) => pattern.test(name));
    return [`token accepted ${colourOf(name)}`, shortName(name), meaning];
  });
  const entry = ([className, name, meaning]) => {
    return element("li", "", element("span", className, element("code", "", name)), element("span", "meaning", meaning));
  };
  const chance = element("li", "meaning", "A percentage is how likely a guess seemed, if those before it were right.");
  const lead = element("li", "lead", "Guessed by"); // on a phone, in place of the meanings
  byId("legend").replaceChildren(lead, ...[...drafters, OWN, REJECTED].map(entry), chance);
}
