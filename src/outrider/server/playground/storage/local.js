// Small values, such as the settings. The browser's storage may be full, damaged or switched off.
import { LOCAL_VALUES } from "./shapes.js";

const VERSION = 1;

/** Sends "refused" when a value could not be stored. */
export const events = new EventTarget();

class Area {
  /** `storage` names a property of the window, as even reading that may throw. */
  constructor(storage) {
    this.storage = storage;
  }

  /** Return what is stored, or null. A name such as "draft.1f2e" has the shape of its first part. */
  load(name) {
    const stored = attempt(() => JSON.parse(this.loadText(name)));
    const hasShape = LOCAL_VALUES[name.split(".")[0]];
    return stored?.version === VERSION && hasShape(stored.value) ? stored.value : null;
  }

  /** Return the stored names that start like this. */
  names(start) {
    const keys = attempt(() => Object.keys(window[this.storage])) ?? [];
    return keys.filter((key) => key.startsWith(`outrider.${start}`)).map((key) => key.slice("outrider.".length));
  }

  loadText(name) {
    return attempt(() => window[this.storage].getItem(`outrider.${name}`));
  }

  save(name, value) {
    try {
      window[this.storage].setItem(`outrider.${name}`, JSON.stringify({ version: VERSION, value }));
    } catch {
      events.dispatchEvent(new Event("refused"));
    }
  }

  remove(name) {
    attempt(() => window[this.storage].removeItem(`outrider.${name}`));
  }
}

export const allTabs = new Area("localStorage");
export const thisTab = new Area("sessionStorage");

/** Return what the action returns, or null if it throws. */
export function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}
