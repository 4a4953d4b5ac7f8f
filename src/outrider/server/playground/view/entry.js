// A conversation in the list: a link to it, and a menu that unfolds below that.
import { button, element, onEscape, setText } from "./dom.js";

export class EntryView {
  #link = element("a");
  #more = button("⋯", () => this.#unfold(this.#menu.hidden));
  #menu = element("div", "menu");
  #row = element("div", "row", this.#link, this.#more);
  view = element("li", "", this.#row, this.#menu);

  /** `actions` has `rename`, `exportText`, `exportJson` and `remove`, each for an id, and `onOpen`. */
  constructor(id, actions) {
    const item = (label, action) => button(label, () => {
      this.#unfold(false);
      this.#more.focus();
      action();
    });
    this.#menu.append(
      item("Rename", () => this.#rename((title) => actions.rename(id, title))),
      item("Delete", () => actions.remove(id, this.#link.textContent)),
      item("Export text", () => actions.exportText(id)),
      item("Export JSON", () => actions.exportJson(id)),
    );
    Object.assign(this.#link, { href: `#${id}`, onclick: actions.onOpen });
    this.#unfold(false);
  }

  /** Fold the menu after a click anywhere else. */
  foldUnlessOwn(target) {
    if (!this.view.contains(target)) this.#unfold(false);
  }

  update(title, isOpen) {
    setText(this.#link, title);
    this.#link.title = title;
    this.#link.ariaCurrent = isOpen ? "page" : null;
    this.#more.ariaLabel = `Options for ${title}`;
  }

  #unfold(isUnfolded) {
    this.#menu.hidden = !isUnfolded;
    this.#more.ariaExpanded = String(isUnfolded);
  }

  #rename(save) {
    const input = Object.assign(element("input"), { value: this.#link.textContent, ariaLabel: "Title" });
    const form = element("form", "row", input, element("button", "", "Save"));
    const close = () => {
      form.replaceWith(this.#row);
      this.#more.focus();
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      save(input.value);
      close();
    };
    onEscape(form, close);
    this.#row.replaceWith(form);
    input.focus();
    input.select();
  }
}
