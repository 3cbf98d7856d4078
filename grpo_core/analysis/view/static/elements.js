// The scripts of this folder are joined into one module, this one first.
// Text reaches the page only as text nodes, attribute values and pixels of a chart, never as markup.

const COLOURS = ["#3b6fe0", "#e8802b", "#1fa37a", "#c94f9b", "#8662d9", "#d64545", "#23a3c4", "#a89318", "#8a6248", "#7c8798"];
const colour = (index) => COLOURS[index % COLOURS.length];

// The summaries of the runs that are on show.
let runs = [];
const comparing = () => runs.length > 1;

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

function replace(element, ...children) {
  element.replaceChildren();
  return fill(element, {}, children);
}

// A field's default value is what was last entered in it, or put there from the URL.
addEventListener("change", ({ target }) => (target.defaultValue = target.value));
const isBeingTyped = (field) => field.matches("input:focus:not([type=checkbox])") && field.value !== field.defaultValue;

// An element whose `show` redraws it only if `key` has changed and nobody is typing in it, so as not to disturb a reader.
function region(selector) {
  const element = h(selector);
  let shown;
  element.show = (key, draw) => {
    if (element.contains(document.activeElement) && isBeingTyped(document.activeElement)) return false;
    if (shown === (shown = JSON.stringify(key))) return false;
    hideTip();
    replace(element, draw());
    drawCharts();
    return true;
  };
  return element;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const distinct = (values) => [...new Set(values)];
const leastBy = (items, measure) => items.reduce((best, item) => (measure(item) < measure(best) ? item : best), items[0]);
const count = (value) => value.toLocaleString("en");
const counted = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const moment = (iso) => `${iso.slice(0, 16).replace("T", " ")} UTC`;

// Only none is 0%, and only all is 100%.
function percent(value) {
  if (value == null) return "–";
  const edge = Math.min(Math.abs(value), Math.abs(1 - value));
  if (edge > 1e-9 && edge < 0.0005) return value < 0.5 ? "<0.1%" : ">99.9%";
  return `${+(100 * value).toFixed(Math.abs(value) < 0.1 || edge < 0.01 ? 1 : 0)}%`;
}

function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e4) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  if (size && size < 1e-3) return (+value.toPrecision(2)).toExponential();
  return String(+value.toPrecision(size >= 1000 ? 4 : 3));
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

// The end of each long path says the most.
const datasetName = (name) => name.replace(/\S{12,}(\/[^\s/]+\/[^\s/]+)/g, "…$1") || "unknown";

// What each question says, from just before where it parts from the one that it is most like.
function titlesOf(rows) {
  const questions = distinct(rows.map((row) => row.question)).sort();
  const shared = (a, b = "") => {
    let length = 0;
    while (length < a.length && a[length] === b[length]) length++;
    return length;
  };
  const starts = new Map(questions.map((question, i) => {
    const length = Math.max(shared(question, questions[i - 1]), shared(question, questions[i + 1]));
    return [question, length < 50 ? 0 : Math.max(question.lastIndexOf(" ", length - 15) + 1, length - 30)];
  }));
  return rows.map(({ question, prompt_id }) => {
    const start = starts.get(question);
    const hasTwin = rows.some((other) => other.question === question && other.prompt_id !== prompt_id);
    return [(hasTwin || !question) && h("code.id", {}, prompt_id.slice(0, 8)), start > 0 && "…", question.slice(start, start + 200)];
  });
}

const swatch = (paint) => h("span.swatch", { style: { background: paint } });
const runName = (run) => h("span.run", {}, swatch(colour(runs.indexOf(run))), run.name);
const statePill = (state) => h(`span.state.${state}`, {}, state);

// The first `labels` columns hold text, and the rest numbers.
function table(headings, rows, labels = 1) {
  const row = (tag, cells) => h("tr", {}, cells.map((cell, i) => h(i < labels ? tag : `${tag}.number`, {}, cell)));
  const body = h("tbody", {}, rows.map((cells) => row("td", cells)));
  return h("div.card.scrolls", {}, h("table", {}, h("thead", {}, row("th", headings)), body));
}

// Each part is [label, amount, colour], and may end with a link.
function shareBar(parts, format) {
  const shown = parts.filter(([, amount]) => amount > 0);
  const total = sum(shown.map(([, amount]) => amount));
  return [
    h("div.bar", {}, shown.map(([label, amount, paint]) => h("span", { title: label, style: { flex: amount / total, background: paint } }))),
    h("div.legend", {}, shown.map(([label, amount, paint, href]) =>
      h(href ? "a" : "span", { href }, swatch(paint), `${label} `, h("b", {}, format(amount)), ` ${percent(amount / total)}`),
    )),
  ];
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
