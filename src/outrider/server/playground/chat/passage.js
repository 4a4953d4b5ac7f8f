// An answer's reasoning or its content: the text, who wrote each part of it, and its Markdown.
import * as api from "./api.js";

// The last line may yet join the block before it, as "2" does a list when it becomes "2. Item".
const OPEN_BLOCKS = 2;
const LONGEST = 50_000; // characters that the server parses at once

export class Passage {
  text = "";
  runs = []; // { start, end, step, drafter }, in order and with no gaps
  blocks = []; // as the server parsed them
  parsed = 0; // how much of the text the blocks cover

  append({ text, step, drafter }) {
    this.runs.push({ start: this.text.length, end: this.text.length + text.length, step, drafter });
    this.text += text;
  }

  /** Cut `text`, which stands at `start`, wherever its token changes. */
  split(text, start) {
    const parts = [];
    let index = this.#runAt(start);
    for (let done = 0; done < text.length; index++) {
      const run = this.runs[index] ?? { end: Infinity };
      const end = Math.max(done, run.end - start);
      parts.push({ text: text.slice(done, end), step: run.step, drafter: run.drafter });
      done = end;
    }
    return parts;
  }

  /** Find the index of the run that holds this place, by bisection. */
  #runAt(place) {
    let [low, high] = [0, this.runs.length];
    while (low < high) {
      const middle = Math.floor((low + high) / 2);
      if (this.runs[middle].end <= place) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  /** Have the server parse what is new. Blocks that can no longer change are not sent again. */
  async parse() {
    const settled = this.blocks.slice(0, -OPEN_BLOCKS);
    const start = settled.length ? this.blocks[settled.length].at : 0;
    const end = Math.min(this.text.length, start + LONGEST);
    if (end <= this.parsed) throw new Error("One block is too long to be parsed.");
    const fresh = await api.markdown(this.text.slice(start, end).toWellFormed());
    this.blocks = [...settled, ...fresh.map((block) => ({ ...block, at: start + block.at }))];
    this.parsed = end;
  }
}
