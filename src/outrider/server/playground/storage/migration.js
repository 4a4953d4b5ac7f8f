// Version 1 kept a single conversation in local storage, as a list of turns. This reads it.
import { Answer } from "../chat/answer.js";
import { Conversation, titleOf } from "../chat/conversation.js";
import { Turn } from "../chat/turn.js";
import { allTabs, attempt } from "./local.js";
import { isTurnOfVersion1 } from "./shapes.js";

// Version 1 moved a conversation that it could not read to the first of these.
const NAMES = ["turns.unreadable", "turns"];

/** Return `{ conversation, removeOriginal }` for each that is there. */
export function earlierConversations() {
  return NAMES.flatMap((name) => {
    const text = allTabs.loadText(name);
    if (!text) return [];
    const removeOriginal = () => allTabs.loadText(name) === text && allTabs.remove(name);
    return [{ conversation: conversationOf(text), removeOriginal }];
  });
}

/** Whatever cannot be read comes along as it is, so that it can still be exported. */
function conversationOf(text) {
  const conversation = new Conversation(`v1-${hashOf(text)}`);
  const stored = attempt(() => JSON.parse(text));
  const turns = stored?.version === 1 && Array.isArray(stored.value) ? stored.value : [text];
  turns.forEach((old, index) => {
    if (isTurnOfVersion1(old)) conversation.add(turnOf(old, String(index)));
    else conversation.unreadable.set(String(index), old);
  });
  conversation.title = titleOf(conversation.turns[0]?.question.text ?? "An earlier conversation");
  return conversation;
}

function turnOf({ question, answer, plain, verdict, model, state }, id) {
  return Object.assign(new Turn({ text: question }), {
    id,
    answer: new Answer(answer.steps),
    plain: plain ? new Answer(plain.steps) : null,
    verdict,
    models: model ? [model] : [],
    state: state === "running" ? "interrupted" : state,
  });
}

/** FNV-1a. With ids that follow from the text, two tabs that move it at once make one copy. */
function hashOf(text) {
  let hash = 0x811c9dc5;
  for (let index = 0; index < text.length; index++) hash = Math.imul(hash ^ text.charCodeAt(index), 0x01000193);
  return `${(hash >>> 0).toString(16)}-${text.length}`;
}
