// The playground: a chat page that shows each step's guesses. `chat/` holds the data and talks to
// the server, `view/` draws it, and the modules beside this one connect the two.
import * as store from "./chat/store.js";
import * as connection from "./connection.js";
import * as conversation from "./conversation.js";
import * as readingAhead from "./reading-ahead.js";
import { byId, sendOnEnter } from "./view/dom.js";
import { showLegend } from "./view/legend.js";
import * as notices from "./view/notices.js";

const prompt = byId("prompt");

function send(racing) {
  if (!prompt.value.trim()) return prompt.focus();
  if (!conversation.ask(prompt.value, racing)) return;
  prompt.value = "";
  store.save("draft", "");
  if (matchMedia("(pointer: fine)").matches) prompt.focus(); // a phone's keyboard would hide the answer
}

// Stop takes the place of Send, so the second half of a double click must press neither.
byId("composer").addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.matches("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send(event.submitter === byId("race"));
};
sendOnEnter(prompt, () => send(false));
prompt.oninput = () => store.save("draft", prompt.value);
byId("stop").onclick = conversation.stop;
byId("new-chat").onclick = conversation.clear;
byId("model").addEventListener("change", () => notices.clear("refusal"));
for (const example of byId("examples").children) {
  example.onclick = () => conversation.ask(example.textContent, false);
}
addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing && !document.querySelector(":popover-open")) conversation.stop();
});

prompt.value ||= store.load("draft") ?? "";
showLegend();
conversation.restore();
readingAhead.start();
connection.check();
