// The box in which the next message is typed, and its buttons.
import * as attachments from "./attachments.js";
import * as navigation from "./navigation.js";
import * as drafts from "./storage/drafts.js";
import * as transcript from "./transcript.js";
import { byId, sendOnEnter } from "./view/dom.js";
import * as notices from "./view/notices.js";

const prompt = byId("prompt");

async function send(racing) {
  const address = navigation.address();
  await Promise.all([navigation.opened, attachments.ready()]);
  if (address !== navigation.address()) return; // the user has moved on
  const question = { text: prompt.value, images: attachments.images() };
  if (!question.text.trim() && !question.images.length) return prompt.focus();
  if (!attachments.check() || !ask(question, racing, attachments.discard)) return;
  prompt.value = "";
  drafts.discard(navigation.address());
}

function ask(question, racing, onTaken = () => {}) {
  if (!transcript.ask(question, racing)) return false;
  onTaken();
  notices.clear("address");
  const { id } = transcript.conversation;
  if (id !== navigation.address()) navigation.nameAddress(id, prompt.value);
  navigator.storage?.persist?.(); // or else the browser may clear its storage when the disk fills
  return true;
}

export function start() {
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
  prompt.oninput = () => drafts.save(navigation.address(), prompt.value);
  byId("stop").onclick = transcript.stop;
  for (const example of byId("examples").children) {
    example.onclick = () => navigation.opened.then(() => ask({ text: example.textContent }, false));
  }
}
