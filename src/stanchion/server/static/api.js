// Calls to the server, with the API key once it has asked for one.
import { byId } from "./dom.js";

const STORED = `stanchion key for ${location.pathname}`;
let asking = null;

/** Throws an Error with the server's own message, unless the status is 200. */
export async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem(STORED);
    const headers = { "Content-Type": "application/json" };
    // A header holds bytes, and the server compares them with the key's UTF-8.
    if (key) headers["X-Api-Key"] = String.fromCharCode(...new TextEncoder().encode(key));
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    const error = (await response.json().catch(() => null))?.error;
    if (error?.type !== "AuthenticationError") {
      throw new Error(error?.message ?? `The server answered with status ${response.status}.`);
    }
    if (key === sessionStorage.getItem(STORED)) await (asking ??= askForKey(key !== null));
  }
}

function askForKey(wasRefused) {
  const dialog = byId("key-dialog");
  byId("key").value = "";
  byId("key-problem").textContent = wasRefused ? "The server refused that key." : "";
  dialog.onclose = () => asking && !dialog.open && dialog.showModal(); // nothing works without one
  dialog.showModal();
  return new Promise((resolve) => {
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(STORED, byId("key").value.trim());
      asking = null;
      dialog.close();
      resolve();
    };
  });
}

/** Each server-sent event's JSON. Throws on an error event, or if the stream is cut short. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
