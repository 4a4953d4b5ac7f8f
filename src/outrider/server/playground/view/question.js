// A turn's question on the page: its text or the box that edits it, and the turn's other versions.
import { imagesOf } from "../chat/images.js";
import { button, element, focusPrompt, onEscape, sendOnEnter, setText } from "./dom.js";
import { onFiles, thumbnail, Tray } from "./images.js";
import * as scroll from "./scroll.js";

export class QuestionView {
  #previous = button("‹", () => this.#step(-1));
  #next = button("›", () => this.#step(1));
  #place = element("span");
  #stepper = element("span", "versions when-idle", this.#previous, this.#place, this.#next);
  #controls = element("span", "buttons", this.#stepper, button("Edit", () => this.edit(), "quiet when-idle"));
  view = element("div", "asked");
  #versions = [];
  #editor = null;

  /** `actions` has `revise(turn, question)`, `showVersion(turn)`, and the store of open `edits`. */
  constructor(turn, actions) {
    this.turn = turn;
    this.actions = actions;
    this.#previous.ariaLabel = "Previous version";
    this.#next.ariaLabel = "Next version";
    const unsent = actions.edits.load(turn);
    if (unsent) this.#showEditor(unsent);
    else this.#showText();
  }

  showVersions(versions) {
    const index = versions.indexOf(this.turn);
    this.#versions = versions;
    this.#stepper.hidden = versions.length < 2;
    this.#previous.disabled = index === 0;
    this.#next.disabled = index === versions.length - 1;
    setText(this.#place, `${index + 1}/${versions.length}`);
  }

  edit() {
    const text = this.#showEditor(this.turn.question);
    text.focus();
    text.setSelectionRange(text.value.length, text.value.length);
    this.view.scrollIntoView({ block: "nearest" });
  }

  closeEdit() {
    if (!this.#editor) return;
    this.actions.edits.discard(this.turn);
    this.#showText();
    focusPrompt();
  }

  /** Return its box for the text. */
  #showEditor(question) {
    const text = element("textarea", "", question.text);
    const edited = () => ({ ...question, text: text.value, images: tray.images });
    const keep = () => text.isConnected && this.actions.edits.save(this.turn, edited());
    const tray = new Tray(imagesOf(question), () => {
      keep();
      text.focus();
    });
    const send = async () => {
      await tray.ready;
      if (text.isConnected && (text.value.trim() || tray.images.length)) this.actions.revise(this.turn, edited());
    };
    const buttons = [button("Cancel", () => this.closeEdit()), button("Send again", send, "main when-idle")];
    this.#editor = element("div", "editor", tray.view, text, element("div", "buttons", ...buttons));
    Object.assign(text, { ariaLabel: "Edit the question", oninput: keep });
    sendOnEnter(text, send);
    onFiles(this.#editor, (files) => tray.add(files));
    onEscape(this.#editor, () => this.closeEdit());
    this.view.replaceChildren(this.#editor);
    return text;
  }

  #showText() {
    this.#editor = null;
    const { question } = this.turn;
    const images = element("ul", "images", ...imagesOf(question).map(thumbnail));
    this.view.replaceChildren(this.#controls, element("div", "question", question.text), images);
  }

  /** The other version has a view of its own, to whose buttons the focus moves. */
  #step(by) {
    scroll.hold();
    const { question } = this.actions.showVersion(this.#versions[this.#versions.indexOf(this.turn) + by]);
    const [onward, back] = by < 0 ? [question.#previous, question.#next] : [question.#next, question.#previous];
    (onward.disabled ? back : onward).focus();
  }
}
