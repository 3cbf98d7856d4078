// Line charts by step, drawn by Chart.js. Of one run, each curve has a colour. Of several, each run has one,
// and each curve a dash.

const DASHES = [[], [6, 3], [2, 3], [8, 3, 2, 3]];
const SMOOTH_FROM = 60; // points
const undrawn = new Map(); // by canvas, how to draw it once it is near the screen
const toggled = new Set(); // the legend entries that the reader has clicked
const cssColour = (name) => getComputedStyle(document.body).getPropertyValue(name);

function drawCharts(event) {
  for (const drawn of Object.values(Chart.instances)) if (!drawn.canvas.isConnected) drawn.destroy();
  for (const [canvas, draw] of undrawn) {
    const isNear = canvas.isConnected && (event?.type === "beforeprint" || canvas.getBoundingClientRect().top < innerHeight + 100);
    if (isNear || !canvas.isConnected) undrawn.delete(canvas);
    if (isNear) draw();
  }
}
for (const type of ["scroll", "resize", "beforeprint"]) addEventListener(type, drawCharts);

// Each line's point at the step under the pointer, the closest first. An evaluation's dot is small, so it attracts.
Chart.Interaction.modes.step = (drawn, event) => {
  const { x, y } = Chart.helpers.getRelativePosition(event, drawn);
  const points = drawn.getSortedVisibleDatasetMetas().flatMap(({ index: datasetIndex, data }) => {
    const { line } = drawn.data.datasets[datasetIndex];
    const element = leastBy(data, (point) => Math.abs(point.x - x));
    return line && element ? [{ element, datasetIndex, index: data.indexOf(element), line }] : [];
  });
  const distance = ({ element }) => Math.hypot(element.x - x, element.y - y);
  const dot = points.find((point) => point.line.isHeldOut && distance(point) < 8);
  const chosen = dot ?? leastBy(points, ({ element }) => Math.abs(element.x - x));
  return points.filter(({ element }) => Math.abs(element.x - chosen.element.x) < 0.1).sort((a, b) => distance(a) - distance(b));
};

// Upright lines: solid at the step that is open, and dashed where a setting changed.
const stepMarks = (marks) => ({
  id: "stepMarks",
  beforeDatasetsDraw({ ctx, chartArea, scales }) {
    for (const { step, isOpen } of marks()) {
      const x = scales.x.getPixelForValue(step);
      ctx.save();
      ctx.strokeStyle = cssColour(isOpen ? "--ink" : "--faint");
      ctx.setLineDash(isOpen ? [] : [3, 3]);
      ctx.beginPath();
      ctx.moveTo(x, chartArea.top);
      ctx.lineTo(x, chartArea.bottom);
      ctx.stroke();
      ctx.restore();
    }
  },
});

// A smooth line needs few points, and each costs time to draw.
function smoothed({ steps, values }) {
  const reach = Math.ceil(values.length / 60);
  const [last, stride] = [values.length - 1, Math.ceil(reach / 2)];
  return [...values.keys()].filter((i) => i % stride === 0 || i === last).map((i) => {
    const near = Math.min(reach, i + 2, last + 2 - i); // narrower at the ends, so that a late turn shows
    const window = values.slice(Math.max(i - near, 0), i + near + 1);
    return { x: steps[i], y: sum(window) / window.length };
  });
}

// A dense line is drawn twice: faintly as it is, and smoothed. The pointer reads it as it is.
function datasetsOf(line) {
  const { steps, values, paint, dash } = line;
  const isDense = !line.isHeldOut && steps.length >= SMOOTH_FROM && !route().get("raw");
  const hasDots = steps.length < (line.isHeldOut ? SMOOTH_FROM : 8);
  const data = steps.map((x, i) => ({ x, y: values[i] }));
  const plain = { key: line.key, borderColor: paint, backgroundColor: paint, borderDash: dash, borderWidth: 1.8, pointRadius: hasDots ? 3 : 0 };
  if (!isDense) return [{ ...plain, line, data }];
  return [
    { ...plain, data: smoothed(line) },
    { ...plain, line, data, borderColor: `${paint}44`, borderDash: [], borderWidth: 1, order: 1 },
  ];
}

function drawLines(canvas, lines, isHidden, { format, linkTo, marksOpenStep }) {
  const [faint, rule] = [cssColour("--faint"), cssColour("--rule")];
  const lastStep = Math.max(1, ...runs.flatMap((run) => Object.values(run.stored).map((steps) => steps.at(-1) ?? 0)), ...lines.map((line) => line.steps.at(-1)));
  const changes = runs.flatMap(changedSteps).map((step) => ({ step }));
  const marks = () => (marksOpenStep && openStep() != null ? [...changes, { step: openStep(), isOpen: true }] : changes);
  const axis = (callback, more) => ({ color: faint, font: { size: 11 }, callback, ...more });
  const isFlat = lines.every((line) => line.values.every((value) => value === 0));
  return new Chart(canvas, {
    type: "line",
    data: { datasets: lines.flatMap(datasetsOf).map((dataset) => ({ ...dataset, hidden: isHidden(dataset.key), clip: 6 })) },
    plugins: [stepMarks(marks)],
    options: {
      animation: false,
      parsing: false,
      normalized: true,
      maintainAspectRatio: false,
      layout: { padding: { top: 4, right: 4 } },
      interaction: { mode: "step" },
      elements: { line: { borderJoinStyle: "round" } },
      scales: {
        x: { type: "linear", min: 0, max: lastStep, grid: { display: false, tickLength: 2 }, border: { display: false }, ticks: axis(number, { precision: 0, maxTicksLimit: 7, maxRotation: 0, includeBounds: false }) },
        y: { beginAtZero: true, suggestedMax: isFlat ? 1 : undefined, grid: { color: rule, drawTicks: false }, border: { display: false }, ticks: axis(format, { maxTicksLimit: 6, padding: 6 }) },
      },
      onClick(_, [point]) {
        if (!point || !linkTo) return;
        const { line } = this.data.datasets[point.datasetIndex];
        location.hash = linkTo(line, line.steps[point.index]);
      },
      plugins: {
        legend: { display: false },
        tooltip: {
          boxWidth: 8,
          boxHeight: 8,
          boxPadding: 4,
          footerFont: { weight: "normal", size: 11 },
          callbacks: {
            title: ([item]) => item && `Step ${item.parsed.x}`,
            label: ({ dataset: { line }, parsed }) => `${comparing() ? `${line.run.name}: ` : ""}${line.label} ${format(parsed.y)}`,
            labelColor: ({ dataset: { line } }) => ({ backgroundColor: line.paint, borderColor: line.paint }),
            footer: () => (linkTo ? "Click to read its samples" : ""),
          },
        },
      },
    },
  });
}

// `labels` names the curves to draw, by their keys. Returns null if no run has any of them.
function chart(title, help, labels, { format = number, curvesOf = (run) => run.curves, ...options } = {}) {
  const has = (run, key) => curvesOf(run)[key]?.[0].length > 0;
  const keys = Object.keys(labels).filter((key) => runs.some((run) => has(run, key)));
  if (!keys.length) return null;
  const lines = runs.flatMap((run, r) =>
    keys.flatMap((key, k) => {
      if (!has(run, key)) return [];
      const [steps, values] = curvesOf(run)[key];
      const [paint, dash] = comparing() ? [colour(r), DASHES[k % 4]] : [colour(k), []];
      return { run, key, label: labels[key], steps, values, paint, dash, isHeldOut: key.startsWith("eval_") };
    }),
  );
  const linkTo = hasSamples() && ((line, step) => stepLink(line.run, line.isHeldOut ? "held-out" : "training", step, options.fields));
  // In a comparison, more than two curves of each run would be a tangle.
  const isHidden = (key) => toggled.has(`${title} ${key}`) !== (comparing() && keys.indexOf(key) > 1);
  const canvas = h(linkTo ? "canvas.clickable" : "canvas", { role: "img", "aria-label": title });
  undrawn.set(canvas, () => drawLines(canvas, lines, isHidden, { format, linkTo, ...options }));

  const legend = keys.map((key, k) => {
    const onclick = ({ currentTarget }) => {
      if (!toggled.delete(`${title} ${key}`)) toggled.add(`${title} ${key}`);
      currentTarget.ariaPressed = String(!isHidden(key));
      const drawn = Chart.getChart(canvas);
      for (const dataset of drawn.data.datasets) dataset.hidden = isHidden(dataset.key);
      drawn.update();
    };
    const style = comparing() ? { "border-top-style": ["solid", "dashed", "dotted", "double"][k % 4] } : { color: colour(k) };
    return h("button", { "aria-pressed": String(!isHidden(key)), onclick }, h("span.stroke", { style }), labels[key]);
  });
  const needsLegend = Object.keys(labels).length > 1 || keys[0].includes(":"); // the user named such a curve
  const caption = h("figcaption", {}, h("h3", {}, title), h("p", {}, help));
  return h("figure.card", { "data-curves": JSON.stringify(keys) }, caption, h("div.plot", {}, canvas), needsLegend && h("div.legend", {}, legend));
}
