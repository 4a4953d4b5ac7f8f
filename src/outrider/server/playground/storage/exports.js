// A conversation as a file. Neither format has markup, so nothing in it can be taken for any.
import { imagesOf } from "../chat/images.js";
import { VERSION } from "./shapes.js";

/** The versions that are shown, to be read. */
export function asText({ title, path }) {
  const sections = path.flatMap(({ question, kept, models }) => {
    const author = models.join(", then ") || "The model";
    const { reasoning, content } = kept.texts;
    const asked = ["You:", ...imagesOf(question).map(({ name }) => `[Image: ${name}]`), question.text];
    return [asked.filter(Boolean).join("\n"), reasoning && `${author}, thinking:\n${reasoning}`, content && `${author}:\n${content}`];
  });
  return fileOf(title, "txt", "text/plain", `${[title, ...sections].filter(Boolean).join("\n\n")}\n`);
}

/** Everything: each version with its steps and images, and damaged turns as they were stored. */
export function asJson({ header, turns, unreadable }) {
  const records = turns.map((turn) => ({ ...turn.record, question: turn.question, steps: turn.steps }));
  const whole = { version: VERSION, ...header, turns: records, unreadable: [...unreadable.values()] };
  return fileOf(header.title, "json", "application/json", JSON.stringify(whole));
}

function fileOf(title, ending, type, text) {
  const words = title.match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["conversation"];
  const name = [...words.join("-")].slice(0, 50).join("");
  return new File([text], `${name}.${ending}`, { type });
}
