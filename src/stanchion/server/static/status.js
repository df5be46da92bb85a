// Turns the server's running totals into the figures at the side.
import { byId, element } from "./dom.js";

const KEPT_SECONDS = 60;
const CHART = { width: 60, height: 20 }; // the viewBox
let readings = [];

const total = ({ replicas }, name) => replicas.reduce((sum, replica) => sum + replica[name], 0);
const change = (from, to, name) => total(to, name) - total(from, name);
const rate = (from, to, name) => change(from, to, name) / (to.time - from.time);

// Zero over zero is a figure that nothing has measured yet.
const shown = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const count = shown((value) => Math.round(value).toLocaleString());
const percent = shown((share) => `${Math.round(100 * share)}%`);
const duration = shown((s) => (s < 1 ? `${(1000 * s).toFixed(s < 0.01 ? 1 : 0)} ms` : `${s.toFixed(1)} s`));

export function showFigures(now) {
  const last = readings.at(-1);
  const isNewServer = last && (now.time <= last.time || change(last, now, "generated_tokens") < 0);
  readings = isNewServer ? [] : readings.filter(({ time }) => now.time - time <= KEPT_SECONDS);
  const [oldest, previous] = [readings[0] ?? now, readings.at(-1) ?? now];
  readings.push(now);
  const gained = (name) => now.latencies[name] - oldest.latencies[name];
  const mean = (kind) => gained(`${kind}_token_seconds`) / gained(`${kind}_tokens`);
  const figures = {
    generated: count(rate(previous, now, "generated_tokens")),
    prompt: count(rate(previous, now, "prompt_tokens")),
    "first-token": duration(mean("first")),
    "later-token": duration(mean("later")),
    running: count(total(now, "running")),
    waiting: count(now.waiting),
    cache: percent(total(now, "cache_usage") / now.replicas.length),
    hits: percent(total(now, "prefix_hits") / total(now, "prefix_queries")),
  };
  for (const [id, text] of Object.entries(figures)) byId(id).textContent = text;
  byId("replicas").replaceChildren(...now.replicas.map(row));
  drawChart(now.time);
}

function row({ is_up, running, cache_usage, restarts }, index) {
  const name = element("td", { className: is_up ? "" : "down" }, `${index} · ${is_up ? "up" : "down"}`);
  const cells = [count(running), percent(cache_usage), count(restarts)];
  return element("tr", {}, name, ...cells.map((text) => element("td", {}, text)));
}

function drawChart(now) {
  const later = readings.slice(1);
  const rates = later.map((reading, i) => rate(readings[i], reading, "generated_tokens"));
  const most = Math.max(1, ...rates);
  const xs = later.map(({ time }) => CHART.width * (1 - (now - time) / KEPT_SECONDS));
  const points = xs.map((x, i) => `${x},${CHART.height * (1 - rates[i] / most)}`).join(" ");
  byId("line").setAttribute("points", points);
  const floor = `${CHART.width},${CHART.height} ${xs[0] ?? CHART.width},${CHART.height}`;
  byId("area").setAttribute("points", `${points} ${floor}`);
}
