// The conversations in IndexedDB. It has four stores:
//
//   headers  by conversation            the title, and the rest of `Conversation.header`
//   turns    by [conversation, turn]    the text, and the rest of `Turn.record`
//   steps    by [conversation, turn]    the tokens and trees, which are most of the bytes
//   images   by [conversation, image]   each image once, as a turn is stored again while it is written
//
// A turn is a record of its own, so tabs that write different turns cannot overwrite each other.
import { imagesOf } from "../chat/images.js";
import { drawnId } from "../chat/turn.js";
import { attempt } from "./local.js";
import { isHeader, isImage, isTurn, VERSION } from "./shapes.js";

const STORES = ["headers", "turns", "steps", "images"];
const LAYOUT = 3; // the version of the database, which rises with each new store

const within = (id) => IDBKeyRange.bound([id], [id, []]); // an array sorts after every string
const stamped = (record) => ({ version: VERSION, ...record });
const draftOf = (id) => `draft.${id}`; // stands for the conversation in the key of an unsent image

let database = null;

/** Return `{ id, header }` for each conversation. A header is as it was stored, so maybe damaged. */
export function headers() {
  return transact("readonly", async (stores) => {
    return (await entries(stores.headers)).map(([id, header]) => ({ id, header }));
  });
}

/** Return the ids of the conversations that have a turn whose record passes the test. */
export function idsWith(test) {
  return transact("readonly", async (stores) => {
    const found = (await entries(stores.turns)).filter(([, record]) => isTurn(record) && test(record));
    return new Set(found.map(([[id]]) => id));
  });
}

/** Return the header, and `{ id, record, steps }` for each turn. Steps are read only where wanted. */
export function read(id, wantsSteps) {
  return transact("readonly", async (stores) => {
    const turns = (await entries(stores.turns, within(id))).map(async ([key, record]) => {
      return { id: key[1], record, steps: wantsSteps(record) ? await done(stores.steps.get(key)) : undefined };
    });
    return { turns: await Promise.all(turns), header: await done(stores.headers.get(id)) };
  });
}

/** Give each of a conversation's images its `url`, if that is stored. */
export function fillImages(id, images) {
  return transact("readonly", async (stores) => {
    for (const image of images) {
      const stored = await done(stores.images.get([id, image.id]));
      if (isImage(stored)) image.url = stored.url;
    }
  });
}

/** Return the images of a conversation's unsent message, in the order in which they were attached. */
export function draftImages(id) {
  return transact("readonly", async ({ images }) => {
    const stored = (await done(images.getAll(within(draftOf(id))))).filter(isImage);
    return stored.sort((a, b) => a.attached - b.attached).map(({ id, name, url }) => ({ id, name, url }));
  });
}

export function saveDraftImage(id, image) {
  const attached = performance.timeOrigin + performance.now();
  return transact("readwrite", ({ images }) => images.put(stamped({ ...image, attached }), [draftOf(id), image.id]));
}

export function removeDraftImage(id, image) {
  return transact("readwrite", ({ images }) => images.delete([draftOf(id), image.id]));
}

/** Store the unsaved turns. `textOnly` leaves out their steps and images. */
export function write(conversation, { textOnly }) {
  return transact("readwrite", async (stores) => {
    const { id } = conversation;
    const header = await done(stores.headers.get(id));
    const isNew = header === undefined; // or the browser's data was cleared while it was open
    for (const turn of [...(isNew ? conversation.turns : conversation.unsaved)]) {
      const stored = await done(stores.turns.get([id, turn.id]));
      if (stored !== undefined) forkIfOvertaken(turn, stored);
      turn.saved = Math.max(Date.now(), turn.saved + 1);
      stores.turns.put(stamped(turn.record), [id, turn.id]);
      if (textOnly) continue;
      stores.steps.put(stamped(turn.steps), [id, turn.id]);
      for (const image of imagesOf(turn.question).filter(({ url }) => url)) {
        if (!(await done(stores.images.count([id, image.id])))) stores.images.put(stamped(image), [id, image.id]);
      }
    }
    if (isNew) {
      for (const [turnId, value] of conversation.unreadable) stores.turns.put(value, [id, turnId]);
      stores.headers.put(stamped(conversation.header), id);
    } else if (isHeader(header)) {
      const { updated, last } = conversation.header; // the title may be newer in the store
      stores.headers.put({ ...header, updated: Math.max(updated, header.updated), last }, id);
    }
  });
}

/** Store the steps of those turns that have none stored. */
export function addMissingSteps({ id, turns }) {
  return transact("readwrite", async ({ steps }) => {
    for (const turn of turns) {
      if (!(await done(steps.count([id, turn.id])))) steps.put(stamped(turn.steps), [id, turn.id]);
    }
  });
}

/** Two tabs may continue one answer. The second to store its text makes that a new version. */
export function forkIfOvertaken(turn, stored) {
  if (!isTurn(stored) || !turn.covers(stored)) turn.id = drawnId();
}

/** A new title also mends a damaged header. */
export function rename(id, title) {
  return transact("readwrite", async (stores) => {
    const header = await done(stores.headers.get(id));
    if (header === undefined) return;
    stores.headers.put(isHeader(header) ? { ...header, title } : stamped({ id, title, updated: 0 }), id);
  });
}

export function remove(id) {
  return transact("readwrite", (stores) => {
    stores.headers.delete(id);
    stores.turns.delete(within(id));
    stores.steps.delete(within(id));
    for (const owner of [id, draftOf(id)]) stores.images.delete(within(owner));
  });
}

/** Do some work in one transaction, and return its result once that is on the disk. */
async function transact(mode, work) {
  database ??= await open();
  const transaction = database.transaction(STORES, mode, { durability: "strict" });
  const ended = new Promise((resolve) => (transaction.oncomplete = transaction.onabort = resolve));
  try {
    const result = await work(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
    if ((await ended).type === "abort") throw new Error("it gave up a write");
    return result;
  } catch (error) {
    attempt(() => transaction.abort()); // unless it has ended
    throw transaction.error ?? error;
  }
}

async function open() {
  const request = indexedDB.open("outrider", LAYOUT);
  request.onupgradeneeded = () => {
    const missing = STORES.filter((name) => !request.result.objectStoreNames.contains(name));
    for (const name of missing) request.result.createObjectStore(name);
  };
  const opened = await done(request);
  // A newer release in another tab can upgrade the database only once this tab lets go of it.
  opened.onversionchange = opened.onclose = () => {
    opened.close();
    database = null;
  };
  return opened;
}

async function entries(store, range) {
  const [keys, values] = await Promise.all([done(store.getAllKeys(range)), done(store.getAll(range))]);
  return keys.map((key, index) => [key, values[index]]);
}

function done(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
