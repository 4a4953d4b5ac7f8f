// Images on the page: as thumbnails, and in the tray of a message that is being written.
import { imageFrom } from "../chat/images.js";
import { arrange, button, element } from "./dom.js";
import * as notices from "./notices.js";

/** An image that the browser cannot show, or has lost, is shown by its name. */
export function thumbnail({ name, url }) {
  const named = (text) => element("span", "name", text);
  const picture = Object.assign(element("img"), { alt: name, onerror: () => picture.replaceWith(named(name)) });
  if (url) picture.src = url;
  return Object.assign(element("li", "", url ? picture : named(`Not stored: ${name}`)), { title: name });
}

export class Tray {
  view = element("ul", "images tray");
  images = [];
  ready = Promise.resolve(); // kept once all the files that it was given are read
  #thumbnails = new WeakMap(); // by image
  #onChange;

  /** `onChange` is given the image that the user has added or removed. */
  constructor(images = [], onChange = () => {}) {
    this.#onChange = onChange;
    this.view.ariaLabel = "Attached images";
    this.show(images);
  }

  show(images) {
    this.images = images;
    for (const image of images) if (!this.#thumbnails.has(image)) this.#thumbnails.set(image, this.#removable(image));
    arrange(this.view, images.map((image) => this.#thumbnails.get(image)));
  }

  /** Attach the files that are images, and say why any others are not. */
  add([...files]) {
    this.ready = this.ready.then(async () => {
      const refusals = [];
      for (const file of files) {
        try {
          const image = await imageFrom(file, this.images);
          this.show([...this.images, image]);
          this.#onChange(image);
        } catch ({ message }) {
          refusals.push(`“${file.name}” was not attached. ${message}`);
        }
      }
      if (refusals.length) notices.show("files", refusals.join(" "));
      else notices.clear("files");
    });
  }

  #removable(image) {
    const remove = button("×", () => {
      this.show(this.images.filter((each) => each !== image));
      this.#onChange(image);
    });
    remove.ariaLabel = `Remove ${image.name}`;
    const made = thumbnail(image);
    made.append(remove);
    return made;
  }
}

/** Pass on the files that are pasted or dropped in `target`. Text that comes with them is pasted too. */
export function onFiles(target, take) {
  target.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  for (const type of ["paste", "drop"]) {
    target.addEventListener(type, (event) => {
      const data = event.clipboardData ?? event.dataTransfer;
      if (!data?.files.length) return;
      if (type === "drop" || !data.getData("text/plain")) event.preventDefault();
      event.stopPropagation();
      take(data.files);
    });
  }
}
