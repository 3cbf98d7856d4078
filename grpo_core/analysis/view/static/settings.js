// The page of what the runs were trained with: settings, and the hashes of their data and code.

const SHORT_VALUE = 160; // characters
const changedSteps = (run) => distinct(Object.values(run.settings).flatMap(({ values }) => values.slice(1).map(([step]) => step))).sort((a, b) => a - b);
const settingNames = () => distinct(runs.flatMap((run) => Object.keys(run.settings)));
const valuesOf = (run, name) => run.settings[name]?.values ?? [[0, "none"]];
const differingSettings = () => settingNames().filter((name) => distinct(runs.map((run) => JSON.stringify(valuesOf(run, name)))).length > 1);

// A long value opens on a click. Until then it shows the part where it first differs from the one most like it.
function settingValue(value, others) {
  if (value.length <= SHORT_VALUE) return h("code", {}, value);
  const shared = others.filter((other) => other !== value).map((other) => value.split("").findIndex((character, i) => character !== other[i]));
  const start = Math.max(0, ...shared.map((length) => (length < 0 ? value.length : length) - SHORT_VALUE / 2));
  const part = [start > 0 && "…", value.slice(start, start + SHORT_VALUE), start + SHORT_VALUE < value.length && "…"];
  return h("details", {}, h("summary", {}, h("code", {}, part)), h("pre.prompt", {}, value));
}

function settingsPage() {
  const element = region("div.page");
  const draw = () => {
    const showsAll = route().get("all");
    const hasChanged = (name) => runs.some((run) => valuesOf(run, name).length > 1);
    const differing = comparing() ? differingSettings() : settingNames().filter((name) => !runs[0].settings[name].is_default);
    const names = distinct([...settingNames().filter(hasChanged), ...(showsAll ? settingNames() : differing)]);
    const rows = names.map((name) => {
      const all = runs.flatMap((run) => valuesOf(run, name).map(([, value]) => value));
      const cell = (run) => valuesOf(run, name).map(([step, value], i) => h("div.value", {}, settingValue(value, all), i > 0 && h("span.tag", {}, `from step ${step}`)));
      return [name, ...runs.map(cell)];
    });
    const which = showsAll ? "All settings. " : `Those that differ ${comparing() ? "between the runs" : "from the defaults"}, or changed during training. `;
    return h("section", {},
      h("div.title", {}, h("h1", {}, "Settings")),
      h("p.note", {}, which, "Data, code and weights are given by a hash of their content. ", h("a", { href: here({ all: showsAll ? null : 1 }) }, showsAll ? "Show fewer" : "Show all")),
      table(["Setting", ...(comparing() ? runs.map(runName) : ["Value"])], rows, Infinity),
    );
  };
  return { element, update: () => void element.show([route().get("all"), runs.map((run) => run.settings)], draw) };
}
