// Polls the server while the page is in view.
import { call } from "./api.js";
import "./chat.js";
import { byId, element } from "./dom.js";
import { showFigures } from "./status.js";

const POLL_MILLISECONDS = 1000;
const STATES = {
  loading: "Loading the model",
  ready: "Ready",
  restarting: "Restarting a worker",
  draining: "Shutting down",
  failed: "Failed",
  unreachable: "No connection",
};
const state = byId("state");

async function listModels() {
  const { data } = await (await call("v1/models")).json();
  const select = byId("model");
  const chosen = select.value;
  select.replaceChildren(...data.map(({ id }) => element("option", { value: id, selected: id === chosen }, id)));
  select.hidden = false;
}

async function poll() {
  const status = await (await call("status")).json();
  if (status.replicas) {
    showFigures(status);
    byId("attach").hidden = !status.takes_pictures;
    if (state.dataset.state !== status.state) await listModels(); // it may be another server now
  }
  return status.state;
}

function showState(name) {
  if (state.dataset.state === name) return; // or a screen reader would repeat it
  state.dataset.state = name;
  state.textContent = STATES[name];
  document.querySelector("aside").classList.toggle("stale", name === "unreachable");
}

byId("show-status").onclick = ({ target }) => {
  target.ariaPressed = String(target.ariaPressed !== "true");
};

for (;;) {
  if (!document.hidden) showState(await poll().catch(() => "unreachable"));
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
