// Messages above the box that the user types in, which is always on screen. Each has a topic, so
// that whatever mends its cause can take it away.
import { button, byId, element } from "./dom.js";

const notices = new Map(); // by topic

/** `actions` maps the label of each button to what it does. */
export function show(topic, message, actions = {}, isProblem = true) {
  if (notices.get(topic)?.firstChild.textContent === message && isProblem) return;
  clear(topic);
  const text = element("p", "", message);
  text.role = isProblem ? "alert" : "status";
  const buttons = Object.entries(actions).map(([label, action]) => button(label, action, ""));
  const close = button("×", () => clear(topic));
  close.ariaLabel = "Dismiss";
  const controls = element("span", "buttons", ...buttons, close);
  notices.set(topic, element("div", isProblem ? "notice problem" : "notice", text, controls));
  byId("notices").append(notices.get(topic));
}

export function clear(...topics) {
  for (const topic of topics) {
    notices.get(topic)?.remove();
    notices.delete(topic);
  }
}
