// The scripts of this folder are joined into one module, this one first.
// Text reaches the page only as text nodes and attribute values, never as markup.

const RUNS = JSON.parse(document.getElementById("data").textContent);
const COMPARING = RUNS.length > 1;
const COLOURS = ["#3b6fe0", "#e8802b", "#1fa37a", "#c94f9b", "#8662d9", "#d64545", "#23a3c4", "#a89318", "#8a6248", "#7c8798"];
const colour = (index) => COLOURS[index % COLOURS.length];

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") for (const rule of Object.entries(value)) element.style.setProperty(...rule);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

// `selector` is a tag with any classes, as in "div.card.wide".
function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function replace(element, ...children) {
  element.replaceChildren();
  return fill(element, {}, children);
}

const count = (value) => value.toLocaleString("en");
const percent = (value) => (value == null ? "–" : `${+(100 * value).toFixed(Math.abs(value) < 0.1 ? 1 : 0)}%`);

function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e4) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  if (size && size < 1e-3) return (+value.toPrecision(2)).toExponential();
  return String(+value.toPrecision(size >= 1000 ? 4 : 3));
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

const swatch = (paint) => h("span.swatch", { style: { background: paint } });
const runName = (run) => h("span.run", {}, swatch(colour(RUNS.indexOf(run))), run.name);

// The first `labels` columns hold text, and the rest numbers.
function table(headings, rows, labels = 1) {
  const row = (tag, cells) => h("tr", {}, cells.map((cell, i) => h(i < labels ? tag : `${tag}.number`, {}, cell)));
  const body = h("tbody", {}, rows.map((cells) => row("td", cells)));
  return h("div.card.scrolls", {}, h("table", {}, h("thead", {}, row("th", headings)), body));
}

const tip = h("div.tip", { role: "tooltip", hidden: true });

function showTip(event, ...content) {
  replace(tip, content).hidden = false;
  const flips = event.clientX + tip.offsetWidth + 30 > innerWidth;
  tip.style.left = `${Math.max(flips ? event.clientX - tip.offsetWidth - 14 : event.clientX + 14, 0)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
}

function hideTip() {
  tip.hidden = true;
}
