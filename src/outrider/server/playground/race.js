// Plain and speculative decoding run in turn, so that each has the machine, and replay together.
import { Answer, element } from "./answer.js";

export async function race(parent, ask) {
  const lanes = [["Plain", "none"], ["Speculative", "auto"]].map(([title, drafters]) => {
    const answer = new Answer();
    return { title, drafters, answer, heading: element("h3", "", title) };
  });
  const verdict = element("p", "verdict", "Running one after the other…");
  verdict.setAttribute("role", "status");
  const columns = lanes.map((lane) => element("div", "", lane.heading, lane.answer.view));
  parent.append(element("div", "lanes", ...columns), verdict);

  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  try {
    for (const { title, drafters, answer, heading } of lanes) {
      // With a salt of its own, neither run can look up an earlier answer.
      await ask(answer, { drafters, seed, cache_salt: `race ${seed} ${drafters}` });
      if (answer.steps[1]) heading.append(`: ${answer.speed.toFixed(1)} tokens per second`);
      answer.view.ariaLabel = `${title}. ${answer.view.ariaLabel}`;
    }
  } catch (error) {
    verdict.textContent = "The race did not finish.";
    throw error;
  }
  const [plain, fast] = lanes.map((lane) => lane.answer);
  const gain = fast.steps[1] ? ` Guessing ran at ${(fast.speed / plain.speed).toFixed(2)}x.` : "";
  const again = element("button", "", "Replay");
  again.onclick = () => [plain, fast].forEach(replay);
  verdict.replaceChildren(plain.text === fast.text ? "The text is equal." : "The text differs!", gain, " ", again);
  if (!matchMedia("(prefers-reduced-motion)").matches) again.click();
}

function replay(answer) {
  answer.steps.forEach((step, index) => {
    const duration = 1000 * (step.seconds - answer.steps[0].seconds);
    const view = answer.view.children[index];
    view.getAnimations().forEach((animation) => animation.cancel());
    view.animate({ opacity: [0, 0] }, duration);
  });
}
