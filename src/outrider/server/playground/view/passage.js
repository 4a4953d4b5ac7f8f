// A passage on the page. Text that the server cannot parse just now is shown as it was written.
import { element } from "./dom.js";
import { showBlocks, tokenSpans } from "./markdown.js";

const LATE = 500; // milliseconds of waiting for the server, before new text is shown unparsed
const PAUSE = 50; // milliseconds between two parses, at least
const REST = 3; // times as long as a parse took is added to that, to leave the server to the model
const RETRY = 2000; // milliseconds after a parse that failed

export class PassageView {
  #blocks = element("div", "markdown");
  #unparsed = element("div", "unparsed");
  view = element("div", "", this.#blocks, this.#unparsed);
  #shown = 0; // how much of the text is on the page
  #isLate = false;
  #hasNews = false; // whether there is a reason to parse again
  #parsing = null;
  #wake = null; // ends the wait after a parse that failed

  /** `onChange` is called when parsed text has been put on the page. */
  constructor(passage, onChange) {
    this.passage = passage;
    this.onChange = onChange;
    this.#showParsed();
  }

  /** Show new text. The promise is kept once all of it is parsed, or cannot be. */
  update() {
    this.#hasNews = true;
    if (this.#isLate) this.#showUnparsed();
    if (this.#isBehind) this.#parsing ??= this.#catchUp().finally(() => (this.#parsing = null));
    return this.#parsing;
  }

  /** Do not wait any longer after a failure, as its cause has been mended. */
  retry() {
    this.#wake?.();
  }

  get #isBehind() {
    return this.passage.parsed < this.passage.text.length;
  }

  async #catchUp() {
    while (this.#hasNews && this.#isBehind) {
      this.#hasNews = false;
      const began = performance.now();
      const timer = setTimeout(() => this.#showUnparsed(), LATE);
      const isParsed = await this.passage.parse().then(() => true, () => false);
      const took = performance.now() - began;
      clearTimeout(timer);
      if (isParsed) this.#showParsed();
      if (!isParsed || took > LATE) this.#showUnparsed();
      this.onChange();
      this.#hasNews ||= isParsed; // a long text takes several parses
      await new Promise((wake) => {
        this.#wake = isParsed ? null : wake;
        setTimeout(wake, isParsed ? PAUSE + REST * Math.min(took, LATE) : RETRY);
      });
    }
  }

  #showParsed() {
    showBlocks(this.#blocks, this.passage);
    this.#unparsed.replaceChildren();
    [this.#shown, this.#isLate] = [this.passage.parsed, false];
  }

  #showUnparsed() {
    const { text } = this.passage;
    for (const span of tokenSpans(this.passage, text.slice(this.#shown), this.#shown)) {
      this.#unparsed.append(span);
    }
    [this.#shown, this.#isLate] = [text.length, true];
  }
}
