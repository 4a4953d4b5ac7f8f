// A question's images, and the server's limits on them. An image is `{ id, name, url }`, with a data
// URL. One that the storage has lost has no `url`.
import { drawnId } from "./turn.js";

const LARGEST = 30_000_000; // bytes of a file
const MOST_PIXELS = 64_000_000;
const MOST_IMAGES = 100; // in a request
const ROOM = 60_000_000; // bytes for data URLs in a request, which leaves 4 MB for its text

// How each format's files begin. The type that a browser gives a file follows only from its name.
const SIGNATURES = {
  png: /^\x89PNG/,
  jpeg: /^\xff\xd8\xff/,
  webp: /^RIFF.{4}WEBP/s,
  gif: /^GIF8/,
  bmp: /^BM/,
  tiff: /^(II[*+]\0|MM\0[*+])/,
  avif: /^.{4}ftyp.*avi[fs]/s,
};

export const TYPES = Object.keys(SIGNATURES).map((format) => `image/${format}`);

export const imagesOf = (question) => question.images ?? [];

/** `model` is an entry of /v1/models. Whether it sees is known only once it is loaded. */
export const isBlind = (model) => Boolean(model?.loaded && model.capabilities && !model.capabilities.includes("vision"));

export const blindness = (model) => `${model.id.split("/").at(-1)} cannot see images. Choose a model that can, or remove them.`;

export function fitInRequest(urls) {
  return urls.length <= MOST_IMAGES && urls.reduce((bytes, url) => bytes + url.length, 0) <= ROOM;
}

/** Read a file that is to join the `others`. If it is refused, the error's message says why. */
export async function imageFrom(file, others) {
  if (others.length >= MOST_IMAGES) throw new Error(`A message can have ${MOST_IMAGES} images.`);
  const start = await file.slice(0, 32).arrayBuffer().catch(unreadable);
  const signature = String.fromCharCode(...new Uint8Array(start));
  const format = Object.keys(SIGNATURES).find((each) => SIGNATURES[each].test(signature));
  if (!format) throw new Error("It is not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF image.");
  if (file.size > LARGEST) throw new Error(`It is over the limit of ${LARGEST / 1e6} MB.`);
  const url = await dataUrlOf(new Blob([file], { type: `image/${format}` })).catch(unreadable);
  if (!fitInRequest([url, ...others.map((image) => image.url ?? "")])) {
    throw new Error(`A message's images can have ${(ROOM * 3) / 4 / 1e6} MB in all.`);
  }
  // Most browsers cannot open a TIFF, so only the server checks one.
  if (format !== "tiff" && (await pixelsIn(url)) > MOST_PIXELS) {
    throw new Error(`It is over the limit of ${MOST_PIXELS / 1e6} million pixels.`);
  }
  return { id: drawnId(), name: file.name, url };
}

function unreadable() {
  throw new Error("It could not be read.");
}

function dataUrlOf(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(blob);
  });
}

function pixelsIn(url) {
  return new Promise((resolve, reject) => {
    const image = new Image();
    image.onload = () => resolve(image.naturalWidth * image.naturalHeight);
    image.onerror = () => reject(new Error("It is damaged, or too large for this browser."));
    image.src = url;
  });
}
