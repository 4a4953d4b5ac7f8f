// A race on the page: its two answers side by side, and how they compare.
import { button, element } from "./dom.js";

const TITLES = ["Plain", "Speculative"];

export function lanes(answers) {
  const lane = (answer, index) => element("section", "", element("h3", "lane", TITLES[index]), answer.view);
  return element("div", "lanes", ...answers.map(lane));
}

export function verdict({ equal, plainSpeed, speed }, answers) {
  const isTimed = plainSpeed > 0 && speed > 0;
  const sameness = equal ? "The text is equal." : "The text differs!";
  const gain = isTimed ? ` Guessing ran at ${(speed / plainSpeed).toFixed(2)}× the speed.` : "";
  const bars = [plainSpeed, speed].flatMap((value, index) => {
    const bar = element("span", "bar");
    bar.style.width = `${(100 * value) / Math.max(plainSpeed, speed)}%`;
    return [element("span", "", TITLES[index]), bar, element("span", "", `${value.toFixed(1)} tokens/s`)];
  });
  const again = answers.length > 1 ? button("Replay", () => replay(answers), "") : "";
  const headline = element("p", "", element("strong", "", sameness + gain), again);
  return element("div", "verdict", headline, isTimed ? element("div", "bars", ...bars) : "");
}

/** They ran one after the other, and replay together. */
export function replay(answers) {
  for (const answer of answers) answer.replay();
}
