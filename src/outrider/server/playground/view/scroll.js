// Keeping the end of the conversation in view, unless the reader has scrolled up.
import { byId } from "./dom.js";

const NEAR = 40; // pixels from the end, within which scrolling down counts as reaching it

const scroller = byId("scroller");
const distanceToEnd = () => scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop;

let isFollowing = true;
let lastTop = 0;

export function follow() {
  isFollowing = true;
  keepUp();
}

export function hold() {
  isFollowing = false;
}

function keepUp() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  byId("latest").hidden = distanceToEnd() <= NEAR;
}

scroller.onscroll = () => {
  // The position also falls when the content shrinks, but then it stays at the end.
  if (scroller.scrollTop < lastTop && distanceToEnd() > 1) isFollowing = false;
  if (scroller.scrollTop > lastTop && distanceToEnd() <= NEAR) isFollowing = true;
  lastTop = scroller.scrollTop;
  byId("latest").hidden = isFollowing || distanceToEnd() <= NEAR;
};
// Thinking that the reader unfolds opens where it is, and does not push itself out of view.
scroller.addEventListener("click", ({ target }) => target.closest("details:not([open]) > summary") && hold());
byId("latest").onclick = follow;

const resizes = new ResizeObserver(keepUp);
resizes.observe(scroller);
resizes.observe(byId("transcript"));
