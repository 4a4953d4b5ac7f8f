// The playground: a chat page that shows each step's guesses. `chat/` holds the data and talks to
// the server, `storage/` keeps it in the browser, `view/` draws it, and the modules beside this one
// connect the three.
import * as attachments from "./attachments.js";
import * as composer from "./composer.js";
import * as connection from "./connection.js";
import * as navigation from "./navigation.js";
import * as readingAhead from "./reading-ahead.js";
import * as sidebar from "./sidebar.js";
import * as transcript from "./transcript.js";
import { byId } from "./view/dom.js";
import { showLegend } from "./view/legend.js";
import * as warnings from "./warnings.js";

byId("new-chat").onclick = navigation.newChat;
addEventListener("keydown", ({ key, isComposing, defaultPrevented }) => {
  if (key !== "Escape" || isComposing || defaultPrevented || document.querySelector(":popover-open")) return;
  if (transcript.conversation.running) transcript.stop();
  else transcript.closeEdits();
});

showLegend();
warnings.start();
navigation.start();
composer.start();
attachments.start();
sidebar.start();
readingAhead.start();
connection.check();
