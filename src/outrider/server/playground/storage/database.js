// The conversations in IndexedDB. It has three stores:
//
//   headers  by conversation            the title, and the rest of `Conversation.header`
//   turns    by [conversation, turn]    the text, and the rest of `Turn.record`
//   steps    by [conversation, turn]    the tokens and trees, which are most of the bytes
//
// A turn is a record of its own, so tabs that write different turns cannot overwrite each other.
import { drawnId } from "../chat/turn.js";
import { attempt } from "./local.js";
import { isHeader, isTurn, VERSION } from "./shapes.js";

const STORES = ["headers", "turns", "steps"];

const within = (id) => IDBKeyRange.bound([id], [id, []]); // an array sorts after every string
const stamped = (record) => ({ version: VERSION, ...record });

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

/** Store the unsaved turns. */
export function write(conversation, { withSteps }) {
  return transact("readwrite", async (stores) => {
    const { id } = conversation;
    const header = await done(stores.headers.get(id));
    const isNew = header === undefined; // or the browser's data was cleared while it was open
    for (const turn of [...(isNew ? conversation.turns : conversation.unsaved)]) {
      const stored = await done(stores.turns.get([id, turn.id]));
      if (stored !== undefined) forkIfOvertaken(turn, stored);
      turn.saved = Math.max(Date.now(), turn.saved + 1);
      stores.turns.put(stamped(turn.record), [id, turn.id]);
      if (withSteps) stores.steps.put(stamped(turn.steps), [id, turn.id]);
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
  const request = indexedDB.open("outrider", VERSION);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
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
