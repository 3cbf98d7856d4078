// Line charts as SVG. Of one run, each curve has a colour. Of several, each run has one, and each curve a dash.

const PLOT = { width: 400, height: 180, left: 44, right: 388, top: 8, bottom: 158 };
const DASHES = ["", "6 3", "2 3", "8 3 2 3"];
const LAST_STEP = Math.max(1, ...RUNS.flatMap((run) => Object.values(run.curves).map(([steps]) => steps.at(-1))));
const redraws = [];
let smoothing = LAST_STEP >= 60;

function ticks(low, high, least = 0) {
  const rough = Math.max((high - low) / 4, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const first = Math.floor(low / gap + 1e-9);
  return Array.from({ length: Math.ceil(high / gap - 1e-9) - first + 1 }, (_, i) => (first + i) * gap);
}

function smoothed(values) {
  const reach = Math.ceil(values.length / 40);
  return values.map((_, i) => {
    const near = values.slice(Math.max(i - reach, 0), i + reach + 1);
    return near.reduce((sum, value) => sum + value) / near.length;
  });
}

// `labels` names the curves to draw, by their keys. Returns null if no run has any of them.
function chart(title, help, labels, { format = number } = {}) {
  const keys = Object.keys(labels).filter((key) => RUNS.some((run) => run.curves[key]));
  if (!keys.length) return null;
  const styleOf = (r, k) => ({ stroke: colour(COMPARING ? r : k), "stroke-dasharray": COMPARING ? DASHES[k % 4] : "" });
  const lines = RUNS.flatMap((run, r) =>
    keys.filter((key) => run.curves[key]).map((key) => {
      const [steps, values] = run.curves[key];
      return { run, key, steps, values, style: styleOf(r, keys.indexOf(key)) };
    }),
  );
  const plot = svg("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": title });
  const hidden = new Set(COMPARING ? keys.slice(2) : []); // more would be a tangle
  const draw = () => drawLines(plot, lines.filter((line) => !hidden.has(line.key)), labels, format);
  redraws.push(draw);
  draw();

  const legend = keys.map((key, k) => {
    const style = { ...styleOf(0, k), ...(COMPARING && { stroke: "currentColor" }) };
    const onclick = (event) => {
      if (!hidden.delete(key)) hidden.add(key);
      event.currentTarget.setAttribute("aria-pressed", String(!hidden.has(key)));
      draw();
    };
    const sample = svg("svg", { viewBox: "0 0 18 8" }, svg("path", { d: "M0 4H18", class: "line", ...style }));
    return h("button", { "aria-pressed": String(!hidden.has(key)), onclick }, sample, labels[key]);
  });
  const caption = h("figcaption", {}, h("h3", {}, title), h("p", {}, help));
  const showsLegend = Object.keys(labels).length > 1;
  return h("figure.card", { "data-curves": keys.join(" ") }, caption, plot, showsLegend && h("div.legend", {}, legend));
}

function drawLines(plot, lines, labels, format) {
  const all = lines.flatMap((line) => [Math.min(...line.values), Math.max(...line.values)]);
  const low = Math.min(...all, 0);
  const high = Math.max(...all, 0);
  const levels = ticks(low, high > low ? high : low + 1);
  const x = (step) => PLOT.left + ((PLOT.right - PLOT.left) * step) / LAST_STEP;
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const path = (steps, values) => steps.map((step, i) => `${i ? "L" : "M"}${x(step).toFixed(1)} ${y(values[i]).toFixed(1)}`).join("");

  const axes = [
    levels.map((level) => [
      svg("path", { d: `M${PLOT.left} ${y(level)}H${PLOT.right}`, class: level ? "rule" : "rule zero" }),
      svg("text", { x: PLOT.left - 6, y: y(level) + 4, "text-anchor": "end" }, format(level)),
    ]),
    ticks(0, LAST_STEP, 1).filter((step) => step <= LAST_STEP).map((step) =>
      svg("text", { x: x(step), y: PLOT.bottom + 16, "text-anchor": "middle" }, number(step)),
    ),
  ];
  const drawn = lines.map(({ key, steps, values, style }) => {
    const isSparse = key.startsWith("eval_") || steps.length < 3;
    const smooths = smoothing && !isSparse;
    return [
      smooths && svg("path", { d: path(steps, values), class: "line raw", stroke: style.stroke }),
      svg("path", { d: path(steps, smooths ? smoothed(values) : values), class: "line", ...style }),
      isSparse && steps.length < 60 && steps.map((step, i) => svg("circle", { cx: x(step), cy: y(values[i]), r: 2.8, fill: style.stroke })),
    ];
  });
  const cursor = svg("path", { class: "rule zero" });
  replace(plot, axes, drawn, cursor);

  plot.onpointermove = (event) => {
    const box = plot.getBoundingClientRect();
    const across = ((event.clientX - box.left) * PLOT.width) / box.width;
    const step = Math.round(LAST_STEP * Math.min(Math.max((across - PLOT.left) / (PLOT.right - PLOT.left), 0), 1));
    cursor.setAttribute("d", `M${x(step)} ${PLOT.top}V${PLOT.bottom}`);
    const rows = lines.map(({ run, key, steps, values, style }) => {
      const i = steps.reduce((best, at, j) => (Math.abs(at - step) < Math.abs(steps[best] - step) ? j : best), 0);
      const name = COMPARING ? `${run.name}: ${labels[key]}` : labels[key];
      return h("div", {}, swatch(style.stroke), `${name} `, h("b", {}, format(values[i])), steps[i] !== step && ` at ${steps[i]}`);
    });
    showTip(event, h("b", {}, `Step ${step}`), rows);
  };
  plot.onpointerleave = () => {
    cursor.removeAttribute("d");
    hideTip();
  };
}

// Each part is [label, amount, colour].
function shareBar(parts, format) {
  const shown = parts.filter(([, amount]) => amount > 0);
  const total = shown.reduce((sum, [, amount]) => sum + amount, 0);
  return [
    h("div.bar", {}, shown.map(([label, amount, paint]) => h("span", { title: label, style: { flex: amount / total, background: paint } }))),
    h("div.legend", {}, shown.map(([label, amount, paint]) =>
      h("span", {}, swatch(paint), `${label} `, h("b", {}, format(amount)), ` ${percent(amount / total)}`),
    )),
  ];
}
