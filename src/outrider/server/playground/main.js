import * as api from "./api.js";
import { Answer, byId, colourOf, element } from "./answer.js";
import { race } from "./race.js";

let messages = [];
let running = null; // an AbortController

async function findModel() {
  const model = await api.model(byId("key").value);
  byId("model").textContent = model.id;
  Object.keys(model.drafters).forEach(colourOf);
  return model.id;
}

function report(error) {
  if (error.status === 401) byId("key-field").hidden = false;
  byId("problem").textContent = error.name === "AbortError" ? "" : error.message;
}

function setRunning(controller) {
  running = controller;
  for (const id of ["send", "race", "clear"]) byId(id).disabled = Boolean(running);
  byId("stop").disabled = !running;
}

async function submit(racing) {
  const content = byId("prompt").value;
  const fields = {
    model: await findModel(),
    messages: [...messages, { role: "user", content }],
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("limit").valueAsNumber,
  };
  const ask = async (answer, more) => {
    const steps = api.steps({ ...fields, ...more }, byId("key").value, running.signal);
    for await (const step of steps) {
      answer.add(step);
      if (byId("prompt").value === content) byId("prompt").value = ""; // kept if it was refused
    }
  };
  byId("turns").querySelector(".hint")?.remove();
  byId("turns").append(element("p", "question", content));
  if (racing) return race(byId("turns"), ask);
  const answer = new Answer();
  byId("turns").append(answer.view);
  try {
    await ask(answer);
  } finally {
    if (answer.text) messages = [...fields.messages, { role: "assistant", content: answer.text }];
  }
}

byId("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return;
  byId("problem").textContent = "";
  setRunning(new AbortController());
  await submit(event.submitter === byId("race")).catch(report);
  setRunning(null);
  if (document.activeElement === document.body) byId("prompt").focus({ preventScroll: true });
};
byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => {
  messages = [];
  byId("turns").replaceChildren();
  byId("tree").replaceChildren();
};
findModel().catch(report);
