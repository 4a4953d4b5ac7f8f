// The images of the unsent message. Like its text, they belong to the conversation's address.
import { blindness, isBlind, TYPES } from "./chat/images.js";
import * as connection from "./connection.js";
import * as library from "./storage/library.js";
import { byId, focusPrompt } from "./view/dom.js";
import { onFiles, Tray } from "./view/images.js";
import * as notices from "./view/notices.js";

/** Sends "changed". */
export const events = new EventTarget();

const trays = new Map(); // by address
let address = "";

export const images = () => trayAt(address).images;

/** A promise, kept once the images that are still being read are attached. */
export const ready = () => trayAt(address).ready;

export function show(wanted) {
  address = wanted;
  notices.clear("files");
  byId("attachments").replaceChildren(trayAt(address).view);
  update();
}

/** Call this once they are part of a turn. */
export function discard() {
  for (const image of images()) library.removeDraftImage(address, image);
  trayAt(address).show([]);
  show(address);
}

/** Take the images along to another address, as when a new chat gets its own. */
export function moveTo(wanted) {
  const [moved, tray] = [images(), trayAt(wanted)];
  tray.show([...new Set([...tray.images, ...moved])]);
  for (const image of moved) library.saveDraftImage(wanted, image);
  discard();
  show(wanted);
}

/** Return whether they can be sent to the chosen model. If not, say so. */
export function check() {
  const model = connection.loadedModel();
  const isRefused = images().length > 0 && isBlind(model);
  if (isRefused) notices.show("blind", blindness(model));
  else notices.clear("blind");
  return !isRefused;
}

function trayAt(id) {
  if (trays.has(id)) return trays.get(id);
  const tray = new Tray([], (image) => {
    if (tray.images.includes(image)) library.saveDraftImage(id, image);
    else library.removeDraftImage(id, image);
    if (document.activeElement === document.body) focusPrompt(); // it was on the removed image
    update();
  });
  tray.ready = library.draftImages(id).then((stored) => {
    tray.show([...stored, ...tray.images]);
    update();
  });
  trays.set(id, tray);
  return tray;
}

function update() {
  check();
  events.dispatchEvent(new Event("changed"));
}

export function start() {
  const picker = Object.assign(byId("files"), { accept: TYPES.join() });
  const attach = (files) => {
    trayAt(address).add(files);
    focusPrompt();
  };
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach(picker.files);
    picker.value = ""; // so that the same file can be chosen again
  };
  onFiles(document, attach);
  byId("model").addEventListener("change", check);
  connection.events.addEventListener("connected", check);
}
