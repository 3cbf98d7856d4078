// The page that lists the runs of the folder.

const size = (bytes) => (bytes < 1e9 ? `${number(bytes / 1e6)} MB` : `${number(bytes / 1e9)} GB`);
const runLink = (names) => `#${withChanges(new URLSearchParams(), { run: names })}`;

// A run that collapsed has finished too, so its state alone would mislead.
function troubles({ warnings, gaps }) {
  const all = [...gaps.map((text) => ({ title: "Files are missing or damaged", text })), ...warnings];
  const title = all.map((one) => `${one.title}. ${one.text}`).join("\n");
  return all.length > 0 && h("small.under.trouble", { title }, h("span.tag", {}, all[0].title), all.length > 1 && ` and ${all.length - 1} more`);
}

function runsPage() {
  const element = region("div.page");
  const ticked = new Set();

  function draw({ folder, runs: listed }) {
    const compare = h("a.button.primary");
    const syncCompare = () => {
      compare.textContent = ticked.size > 1 ? `Compare ${ticked.size} runs` : "Tick runs to compare";
      if (ticked.size > 1) compare.href = runLink([...ticked]);
      else compare.removeAttribute("href");
    };
    syncCompare();
    const isLive = ({ state }) => state === "running";
    const rows = [...listed].sort((a, b) => isLive(b) - isLive(a)).map((status) => {
      const { name, scores } = status;
      const onchange = ({ target }) => syncCompare(target.checked ? ticked.add(name) : ticked.delete(name));
      const label = "loss" in scores ? "loss " : "";
      const score = (value) => (value == null ? "–" : [h("span.before", {}, label), number(value)]);
      return [
        h("input", { type: "checkbox", "aria-label": `Compare ${name}`, checked: ticked.has(name), onchange }),
        [h("a.name", { href: runLink(name) }, name), status.reason && h("small.under.reason", { title: status.reason }, status.reason), troubles(status)],
        statePill(status.state),
        status.objective ?? "–",
        status.objective !== "eval" && [h(`progress.${status.state}`, { value: status.step, max: status.total_steps || 1 }), h("small.under", {}, progress(status))],
        score(scores.reward ?? scores.loss),
        score(scores.held_out),
        percent(scores.pass_at_1),
        size(status.size_bytes),
        /^\d{4}-/.test(status.started) ? moment(status.started) : "–",
      ];
    });
    const headings = ["", "Run", "State", "Kind", "Progress", "Latest reward", "Held-out", "Held-out pass@1", "Size", "Started"];
    return h("section.runs", {}, h("div.title", {}, h("h1", {}, counted(rows.length, "run")), h("small", {}, folder), compare), table(headings, rows, 5));
  }

  async function update() {
    const listing = await ask("runs");
    if (listing.runs[0]?.url === listing.folder) return location.replace(runLink(listing.runs[0].name));
    element.show(listing, () => draw(listing));
  }

  return { element, update };
}
