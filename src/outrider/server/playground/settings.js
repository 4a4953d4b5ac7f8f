// The settings' form: remembered, checked, and turned into the fields of a request.
import { drawnId } from "./chat/turn.js";
import { allTabs } from "./storage/local.js";
import { byId, setText } from "./view/dom.js";

const RULES = {
  temperature: "The temperature must be a number from 0 to 2, or empty.",
  limit: "Most tokens must be a whole number from 1 to a billion, or empty.",
};

// With a salt of its own, this browser shares no cached text with others at the same address.
const salt = allTabs.load("salt") ?? drawnSalt();
const form = byId("settings");
const inputs = [...form.elements];
const firstInvalid = () => inputs.find((input) => !input.validity.valid);

export const areValid = () => !firstInvalid();

/** Return whether all is valid. If not, show the field that is not. */
export function check() {
  const invalid = firstInvalid();
  if (invalid) {
    form.showPopover();
    invalid.focus();
  }
  return !invalid;
}

/** The messages are only the system's. An empty field is sent as null, which leaves the choice to the model. */
export function fields() {
  const number = (id) => (byId(id).value ? byId(id).valueAsNumber : null);
  const system = byId("system").value.trim();
  return {
    messages: system ? [{ role: "system", content: system }] : [],
    cache_salt: salt,
    temperature: number("temperature"),
    max_tokens: number("limit"),
    enable_thinking: { on: true, off: false }[byId("thinking").value],
  };
}

export function editSystemPrompt() {
  form.showPopover();
  byId("system").focus();
}

function drawnSalt() {
  const drawn = drawnId(16);
  allTabs.save("salt", drawn);
  return drawn;
}

function apply() {
  setText(byId("settings-problem"), RULES[firstInvalid()?.id] ?? "");
  document.body.classList.toggle("uncoloured", byId("colours").value === "off");
}

const stored = allTabs.load("settings") ?? {};
for (const input of inputs) input.value = stored[input.id] ?? input.value;
apply();
form.onsubmit = (event) => event.preventDefault();
form.oninput = ({ target }) => {
  apply();
  // Only this field, as another tab may have stored a system prompt since this one was opened.
  allTabs.save("settings", { ...allTabs.load("settings"), [target.id]: target.value });
};
