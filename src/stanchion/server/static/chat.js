// The conversation.
import { call, events } from "./api.js";
import { byId, element } from "./dom.js";
import { attached, setAttached } from "./pictures.js";

const NEAR_THE_END = 48; // pixels
const input = byId("message");
let messages = [];
let running = null; // the AbortController of the reply that is streaming

const paragraph = (text = "") => element("p", { className: "text", dir: "auto" }, text);

class ReplyView {
  reasoning = paragraph();
  content = paragraph();
  thoughts = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.reasoning);
  note = element("p", { className: "note" }, "Waiting for the model…");
  // While it is busy, screen readers hold back, and do not announce each token.
  node = element("article", { ariaLabel: "Model", ariaBusy: "true" }, this.thoughts, this.content, this.note);

  get isEmpty() {
    return this.thoughts.hidden && !this.content.firstChild.length;
  }

  add({ reasoning, content }) {
    if (reasoning && this.thoughts.hidden) Object.assign(this.thoughts, { hidden: false, open: true });
    if (reasoning) write(this.reasoning, reasoning);
    if (content) write(this.content, content);
    if (!this.isEmpty) this.note.textContent = "";
  }

  end(note, isProblem = false) {
    Object.assign(this.note, { textContent: note, className: isProblem ? "problem" : "note" });
    this.node.ariaBusy = "false";
  }

  get message() {
    const reasoning = this.reasoning.textContent || undefined;
    return { role: "assistant", content: this.content.textContent, reasoning };
  }
}

function write({ firstChild: text }, more) {
  text.appendData(text.length ? more : more.trimStart());
}

/** Follows the reply down, unless the reader has scrolled away. */
function following(change) {
  const scroller = byId("scroller");
  const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  change();
  if (below < NEAR_THE_END) scroller.scrollTop = scroller.scrollHeight;
}

function userMessage(text, pictures) {
  const parts = pictures.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

function requestBody(turns) {
  const system = byId("system").value.trim();
  return JSON.stringify({
    model: byId("model").value || null,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: byId("temperature").valueAsNumber, // an empty field gives null: the default
    max_completion_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
}

/** Returns the note that goes under the reply. */
async function stream(turns, view, signal) {
  const start = performance.now();
  const response = await call("v1/chat/completions", { method: "POST", body: requestBody(turns), signal });
  let tokens, reason;
  for await (const { choices, usage } of events(response)) {
    following(() => view.add(choices[0]?.delta ?? {}));
    reason = choices[0]?.finish_reason ?? reason;
    tokens = usage?.completion_tokens ?? tokens;
  }
  const seconds = ((performance.now() - start) / 1000).toFixed(1);
  const cut = reason === "length" ? ", cut off at the limit" : "";
  return `${tokens} ${tokens === 1 ? "token" : "tokens"} in ${seconds} s${cut}`;
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = controller ? "Stop" : "Send";
}

async function send(text, pictures) {
  const history = messages; // "New chat" may replace the list meanwhile
  const asked = userMessage(text, pictures);
  const images = pictures.map((picture) => element("img", picture));
  const question = element("article", { className: "user", ariaLabel: "You" }, ...images, paragraph(text));
  const view = new ReplyView();
  byId("turns").append(question, view.node);
  view.node.scrollIntoView({ block: "end" });
  setRunning(new AbortController());
  try {
    const note = await stream([...history, asked], view, running.signal);
    following(() => view.end(note));
  } catch (error) {
    const problem = running.signal.aborted ? "" : error.message;
    if (view.isEmpty && history === messages) {
      question.remove();
      view.node.remove();
      return giveBack(text, pictures, problem);
    }
    following(() => view.end(problem || "Stopped", Boolean(problem)));
  } finally {
    setRunning(null);
  }
  history.push(asked, view.message);
}

/** A message that got no reply goes back into the box, before whatever was typed since. */
function giveBack(text, pictures, problem) {
  input.value = [text, input.value].filter(Boolean).join("\n");
  setAttached([...pictures, ...attached()]);
  byId("problem").textContent = problem;
}

function showSettings(isShown) {
  byId("settings").hidden = !isShown;
  byId("show-settings").ariaExpanded = String(isShown);
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const [text, pictures] = [input.value, attached()];
  if (running || (!text.trim() && !pictures.length)) return;
  input.value = byId("problem").textContent = "";
  setAttached([]);
  send(text, pictures);
};
byId("send").onclick = (event) => {
  if (!running) return;
  event.preventDefault();
  running.abort();
};
input.onkeydown = (event) => {
  const hasKeyboard = matchMedia("(hover: hover)").matches; // a phone's has no Shift-Enter
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("clear").onclick = () => {
  messages = [];
  running?.abort();
  byId("turns").replaceChildren();
  byId("problem").textContent = "";
  input.focus();
};
byId("show-settings").onclick = () => showSettings(byId("settings").hidden);
byId("settings").addEventListener("invalid", () => showSettings(true), { capture: true });
