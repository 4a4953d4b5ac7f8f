// Telling the user when the browser does not keep what it was given.
import * as library from "./storage/library.js";
import * as local from "./storage/local.js";
import * as notices from "./view/notices.js";

const CAUSES = {
  QuotaExceededError: "The browser's storage is full. Delete a conversation to make room.",
  VersionError: "A newer Outrider has stored the conversations in this browser, and this one cannot open them.",
};
const ADVICE = "You can go on, but export what you want to keep before you close this tab.";
const SMALL_VALUES = "The browser's storage is full or switched off, so a reload may lose the settings and an unsent message.";

const askBeforeLeaving = (event) => library.hasUnsavedTurns() && event.preventDefault();

export function start() {
  library.events.addEventListener("failed", ({ detail: error }) => {
    const cause = CAUSES[error.name] ?? `The browser's storage is switched off or failing (${error.message}).`;
    notices.clear("small values");
    notices.show("storage", `${cause} ${ADVICE}`);
    addEventListener("beforeunload", askBeforeLeaving);
  });
  library.events.addEventListener("saved", () => {
    notices.clear("storage");
    removeEventListener("beforeunload", askBeforeLeaving);
  });
  local.events.addEventListener("refused", () => notices.show("small values", SMALL_VALUES), { once: true });
}
