// All conversations. This keeps those in memory in step with the database and with the other tabs.
// When the database fails, they go on in memory.
import { Conversation } from "../chat/conversation.js";
import { imagesOf } from "../chat/images.js";
import { Turn } from "../chat/turn.js";
import * as database from "./database.js";
import * as drafts from "./drafts.js";
import { earlierConversations } from "./migration.js";
import * as rescue from "./rescue.js";
import { isHeader, isSteps, isTurn } from "./shapes.js";

const DAMAGED = "A damaged conversation";

/**
 * Sends "changed" and "deleted" with a conversation's id as `detail`, "failed" with the database's
 * error, and "saved" once nothing is left unsaved.
 */
export const events = new EventTarget();

const inMemory = new Map(); // by id: the open conversation, and any that are running or unsaved
const otherTabs = new BroadcastChannel("outrider");
const changes = new WeakMap(); // for each turn, how often a save of it has been asked for
let queue = Promise.resolve();

/** Return `{ id, title, updated }` for each conversation that has this text, the latest first. */
export async function list(query) {
  const has = (text) => text.toLowerCase().includes(query.toLowerCase());
  const matches = ({ question, answer, plain }) => {
    return has(question.text) || [answer, plain].some((texts) => texts && (has(texts.content) || has(texts.reasoning)));
  };
  const found = (query && (await enqueue(() => database.idsWith(matches)))) || new Set();
  const listed = new Map();
  for (const { id, header } of (await enqueue(database.headers)) ?? []) {
    listed.set(id, isHeader(header) ? { ...header, id } : { id, title: DAMAGED, updated: 0 });
  }
  for (const { id, header, unsaved, isEmpty } of inMemory.values()) {
    if (!listed.has(id) && !isEmpty) listed.set(id, header);
    if ([...unsaved].some((turn) => matches(turn.record))) found.add(id);
  }
  const wanted = [...listed.values()].filter(({ id, title }) => has(title) || found.has(id));
  return wanted.sort((a, b) => b.updated - a.updated);
}

/** Return the conversation with this id, which is empty if there is none. */
export async function open(id) {
  if (!inMemory.has(id)) inMemory.set(id, new Conversation(id));
  const conversation = inMemory.get(id);
  await enqueue(() => load(conversation));
  return conversation;
}

/** Keep the shown conversation in memory, and let go of those that can be loaded again. */
export function keepOnly(shown) {
  for (const { id, running, unsaved, isStored, isEmpty } of inMemory.values()) {
    if (!running && !unsaved.size && (isStored || isEmpty)) inMemory.delete(id);
  }
  inMemory.set(shown.id, shown);
}

/** Store a turn that has changed, any that failed before, and which versions are shown. */
export function save(conversation, turn = null) {
  if (turn) {
    conversation.unsaved.add(turn);
    changes.set(turn, (changes.get(turn) ?? 0) + 1);
  }
  return enqueue(async () => {
    try {
      await write(conversation);
    } catch (error) {
      // The text is a small part of a turn, and may still fit. The turns count as unsaved.
      if (error.name === "QuotaExceededError") await database.write(conversation, { textOnly: true });
      throw error;
    } finally {
      announce("changed", conversation.id);
    }
  });
}

export async function rename(id, title) {
  await enqueue(() => database.rename(id, title));
  if (inMemory.has(id)) inMemory.get(id).title = title;
  announce("changed", id);
}

export async function remove(id) {
  forget(id);
  drafts.remove(id);
  rescue.remove(id);
  await enqueue(() => database.remove(id));
  announce("deleted", id);
  for (const conversation of withUnsavedTurns()) save(conversation); // there may be room now
  if (!hasUnsavedTurns()) emit("saved");
}

/** The images of an unsent message. An id of "" stands for a new chat. */
export const draftImages = async (id) => (await enqueue(() => database.draftImages(id))) ?? [];
export const saveDraftImage = (id, image) => enqueue(() => database.saveDraftImage(id, image));
export const removeDraftImage = (id, image) => enqueue(() => database.removeDraftImage(id, image));

export function hasUnsavedTurns() {
  return withUnsavedTurns().length > 0;
}

/** Move what version 1 stored into the database. Return the id of its conversation, if it had one. */
export function migrate() {
  let latest = null;
  for (const { conversation, removeOriginal } of earlierConversations()) {
    if (conversation.isEmpty) {
      removeOriginal();
      continue;
    }
    latest = conversation.id;
    inMemory.set(latest, conversation);
    conversation.unsaved = new Set(conversation.turns);
    enqueue(async () => {
      const { header } = await database.read(conversation.id, () => false);
      if (header === undefined) await write(conversation);
      else await database.addMissingSteps(conversation); // it was moved before, maybe into a full storage
      conversation.unsaved.clear();
      removeOriginal();
      announce("changed", conversation.id);
    });
  }
  return latest;
}

/** Store the turns that a page had not saved when it was closed. */
export function recover() {
  const left = rescue.leftTurns();
  for (const id of new Set(left.map((each) => each.id))) {
    const own = left.filter((each) => each.id === id);
    const [turns, turnIds] = [own.map(({ turn }) => turn), own.map(({ turn }) => turn.id)];
    const conversation = inMemory.get(id) ?? new Conversation(id);
    inMemory.set(id, conversation);
    enqueue(async () => {
      conversation.title ||= own[0].title;
      conversation.restore(turns);
      await load(conversation);
      await write(conversation);
      for (const turnId of turnIds) rescue.remove(id, turnId); // a turn that forked has a new id
      announce("changed", id);
    });
  }
}

async function write(conversation) {
  if (conversation.isDeleted) return;
  const written = [...conversation.unsaved].map((turn) => ({ turn, id: turn.id, change: changes.get(turn) }));
  await database.write(conversation, { textOnly: false });
  for (const { turn, id, change } of written) {
    if (change === changes.get(turn)) conversation.unsaved.delete(turn);
    rescue.remove(conversation.id, id);
  }
  conversation.isStored = true;
  const hasForked = written.some(({ turn, id }) => turn.id !== id);
  if (hasForked) await load(conversation); // for the other tab's version
  if (!hasUnsavedTurns()) emit("saved");
}

/** Bring a conversation up to date. A turn that this tab is writing, or has not saved, stays. */
async function load(conversation) {
  const isNews = (record) => isTurn(record) && record.saved !== conversation.find(record.id)?.saved;
  const { header, turns } = await database.read(conversation.id, isNews);
  const added = turns.map(({ record }) => record).filter((record) => isTurn(record) && !conversation.find(record.id));
  const unfilled = [...added, ...conversation.unsaved].flatMap(({ question }) => imagesOf(question)).filter(({ url }) => !url);
  if (unfilled.length) await database.fillImages(conversation.id, unfilled);
  const [isFirstLoad, loaded] = [!conversation.isStored, []];
  for (const { id, record, steps } of turns) {
    if (!isTurn(record)) conversation.unreadable.set(id, record);
    if (!isNews(record)) continue;
    const known = conversation.find(id);
    if (known?.progress || conversation.unsaved.has(known)) {
      database.forkIfOvertaken(known, record);
      if (known.id === id) continue;
    }
    loaded.push((conversation.find(id) ?? new Turn()).load(record, isSteps(steps) ? steps : null));
  }
  conversation.include(loaded);
  if (header === undefined) return;
  conversation.isStored = true;
  conversation.title = isHeader(header) ? header.title : DAMAGED;
  if (isFirstLoad) conversation.show([...conversation.unsaved].at(-1) ?? conversation.find(header?.last));
}

function forget(id) {
  const conversation = inMemory.get(id);
  if (!conversation) return;
  conversation.isDeleted = true;
  conversation.running?.abort();
  inMemory.delete(id);
}

function withUnsavedTurns() {
  return [...inMemory.values()].filter((conversation) => conversation.unsaved.size);
}

/** Run the jobs one after the other, so that a load never meets half a save. A failure gives null. */
function enqueue(job) {
  queue = queue.then(job).catch((error) => {
    emit("failed", error);
    return null;
  });
  return queue;
}

function emit(type, detail) {
  events.dispatchEvent(new CustomEvent(type, { detail }));
}

function announce(type, id) {
  emit(type, id);
  otherTabs.postMessage({ type, id });
}

otherTabs.onmessage = async ({ data: { type, id } }) => {
  const conversation = inMemory.get(id);
  if (type === "deleted") forget(id);
  else if (conversation) await enqueue(() => load(conversation));
  emit(type, id);
};

addEventListener("pagehide", () => {
  for (const conversation of inMemory.values()) {
    for (const turn of conversation.turns) if (turn.progress) conversation.unsaved.add(turn);
    rescue.leave(conversation);
  }
});
