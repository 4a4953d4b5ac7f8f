// Messages above the box that the user types in, which is always on screen. Each has a topic, so
// that whatever mends its cause can take it away.
import { button, byId, element } from "./dom.js";

const notices = new Map(); // by topic

export function show(topic, message, isProblem = true) {
  if (notices.get(topic)?.firstChild.textContent === message) return;
  clear(topic);
  const text = element("p", "", message);
  text.role = isProblem ? "alert" : "status";
  const close = button("×", () => clear(topic));
  close.ariaLabel = "Dismiss";
  notices.set(topic, element("div", isProblem ? "notice problem" : "notice", text, close));
  byId("notices").append(notices.get(topic));
}

export function clear(topic) {
  notices.get(topic)?.remove();
  notices.delete(topic);
}
