// All that is on show is in the URL, after the #, so that any view can be bookmarked, even in a file.

const PAGE_ROWS = 50;
const route = () => new URLSearchParams(location.hash.slice(1));
const numberAt = (name) => (route().get(name) ? Number(route().get(name)) : null);

// `base` with these changes. A null removes a name, and a list repeats it.
function withChanges(base, changes) {
  for (const [name, values] of Object.entries(changes)) {
    base.delete(name);
    for (const value of [values].flat()) if (value != null && value !== "") base.append(name, value);
  }
  return base;
}

const here = (changes) => `#${withChanges(route(), changes)}`;
const pageLink = (page, fields = {}) => `#${withChanges(new URLSearchParams(), { run: route().getAll("run"), page, ...fields })}`;

// In a comparison, the pages that read samples read those of one run.
const runInHand = () => runs.find((run) => run.key === route().get("of")) ?? runs[0];
const asInHand = (run) => ({ of: comparing() ? run.key : null });

function splitInHand(run) {
  const split = route().get("split");
  if (split === "training" || split === "held-out") return split;
  return run.stored.training.length || !run.stored["held-out"].length ? "training" : "held-out";
}

// A link to the stored step that is nearest to this one.
function stepLink(run, split, step, fields = {}) {
  const found = run.stored[split].length ? split : "training";
  const nearest = leastBy(run.stored[found], (stored) => Math.abs(stored - step));
  return pageLink("samples", { ...asInHand(run), split: found === "training" ? null : found, step: nearest, ...fields });
}

// A field of the URL as a form control. A change also clears the fields in `resets`.
function control(tag, name, label, attributes, resets, ...children) {
  const onchange = ({ target }) => {
    const value = target.type === "checkbox" ? (target.checked ? 1 : null) : target.value;
    location.hash = here({ ...Object.fromEntries(resets.map((field) => [field, null])), [name]: value });
  };
  return h(tag, { name, "aria-label": label, onchange, ...attributes }, children);
}

// Each option is [value, text]. With nothing to choose between, there is no menu.
function menu(name, label, options, resets) {
  const items = options.map(([value, text]) => h("option", { value }, text));
  return options.filter(([value]) => value).length > 1 && control("select", name, label, {}, resets, items);
}

function scopeMenus(run, split, resets) {
  const names = distinct(run.datasets.filter((row) => row.split === split).map((row) => row.dataset));
  const splits = [["training", "Training"], ["held-out", "Held-out"]].filter(([name]) => run.stored[name].length);
  return [
    menu("of", "Run", runs.map(({ key, name }) => [key, name]), [...resets, "dataset", "verifier"]),
    menu("split", "Split", splits, [...resets, "step", "dataset", "verifier"]),
    menu("dataset", "Data set", [["", "Any data set"], ...names.map((name) => [name, datasetName(name)])], resets),
  ];
}

// Makes the controls agree with the URL. A refresh leaves alone the one in use, such as an open menu.
function syncControls(parent, isRefresh) {
  for (const field of parent.querySelectorAll("[name]")) {
    const value = route().get(field.name);
    if (isBeingTyped(field) || (isRefresh && field === document.activeElement)) continue;
    if (field.type === "checkbox") field.checked = Boolean(value);
    else field.value = field.defaultValue = value ?? field.options?.[0].value ?? "";
  }
}

function pager(total, noun, resets) {
  const offset = numberAt("offset") ?? 0;
  if (total <= PAGE_ROWS) return h("div.pager", {}, counted(total, noun));
  const arrow = (text, label, to) => h("a.button", { "aria-label": label, href: to >= 0 && to < total && here({ ...resets, offset: to || null }) }, text);
  const range = `${count(offset + 1)}–${count(Math.min(offset + PAGE_ROWS, total))} of ${counted(total, noun)}`;
  return h("div.pager", {}, h("span", {}, range), arrow("‹", "Previous page", offset - PAGE_ROWS), arrow("›", "Next page", offset + PAGE_ROWS));
}

// Marks one link of a list as the chosen one.
function markChosen(list, index) {
  list.querySelectorAll("a.item").forEach((item, i) => (item.ariaCurrent = i === index ? "true" : null));
}
