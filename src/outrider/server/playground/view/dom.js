// Making elements. A string among the children always becomes text, and never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function button(label, action, className = "quiet") {
  return Object.assign(element("button", className, label), { type: "button", onclick: action });
}

/** Browsers have a clipboard only for pages on localhost or HTTPS. */
export function copyButton(label, getText) {
  const made = button(label, async () => {
    const copying = navigator.clipboard.writeText(getText());
    made.textContent = await copying.then(() => "Copied", () => "Not copied");
    setTimeout(() => (made.textContent = label), 1500);
  });
  made.hidden = !navigator.clipboard;
  return made;
}

/** Leave an equal text alone, so that a screen reader does not announce it again. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** On a keyboard, Enter sends and Shift+Enter starts a new line. A phone has the button. */
export function sendOnEnter(textarea, send) {
  textarea.addEventListener("keydown", (event) => {
    const isNewLine = event.shiftKey || matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || event.isComposing || isNewLine) return;
    event.preventDefault();
    if (!event.repeat) send(); // a held key may have been pressed in another field
  });
}

/** Handle Escape inside an element, so that it does not also stop an answer or close a panel. */
export function onEscape(target, action) {
  target.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.preventDefault();
    action();
  });
}

/** Put the focus where the next message is typed. Not on a phone, whose keyboard would hide the answer. */
export function focusPrompt() {
  if (!matchMedia("(pointer: coarse)").matches) byId("prompt").focus();
}

/** Give `parent` these children. Those that are in place stay there, and so keep the focus. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

export function download(file) {
  const href = URL.createObjectURL(file);
  Object.assign(element("a"), { href, download: file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
