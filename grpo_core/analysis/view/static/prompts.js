// The page for following prompts: how each fared, and one prompt's visits across steps and runs.

const VERDICTS = {
  newly: ["Newly solved", "#3b6fe0"],
  lost: ["No longer solved", "#e8802b"],
  never: ["Never solved", "#d64545"],
  sometimes: ["Sometimes solved", "#9aa4b2"],
  always: ["Always solved", "#1fa37a"],
  unscored: ["Not scored", "#8662d9"],
};
const NO_PROMPT = { prompt: null, visit: null };

function promptsPage() {
  const [controls, shares, list, detail] = ["div.card.controls", "div.card", "div.list", "div.detail"].map(region);
  const element = h("div.page", {}, h("section", {}, controls, shares, h("div.browser", {}, h("aside.card", {}, list), detail)));

  async function update(isRefresh) {
    const run = runInHand();
    const split = splitInHand(run);
    const resets = ["prompt", "visit", "offset"];
    controls.show([run.key, split, run.datasets.map((set) => set.dataset)], () =>
      h("div.row", {},
        control("input", "q", "Search the prompts", { type: "search", placeholder: "Search the prompts, and press Enter" }, resets),
        scopeMenus(run, split, resets),
        menu("verdict", "Verdict", [["", "Any verdict"], ...Object.entries(VERDICTS).map(([name, [label]]) => [name, label])], resets),
      ),
    );
    syncControls(controls, isRefresh);

    const filter = { run: run.key, split, q: route().get("q") ?? "", dataset: route().get("dataset"), verdict: route().get("verdict"), offset: numberAt("offset") ?? 0 };
    const page = await ask("prompts", filter);
    shares.show([filter, page.verdicts], () => verdictShares(run, split, page.verdicts));
    list.show([filter, page.rows.map((row) => [row.prompt_id, row.verdict, row.visit_count]), page.total], () => promptList(page));
    const id = route().get("prompt") ?? page.rows[0]?.prompt_id;
    markChosen(list, page.rows.findIndex((row) => row.prompt_id === id));
    if (isRefresh && id && !route().get("prompt")) return; // or a prompt that is being read might change

    const visits = await Promise.all(runs.map((one) => (id ? ask("visits", { run: one.key, split, prompt_id: id }) : [])));
    const all = visits.flatMap((ofRun, r) => ofRun.map((visit) => ({ ...visit, run: runs[r], name: `${r}.${visit.step}.${visit.group_id}` })));
    const open = openVisits(run, all);
    const groups = await Promise.all(open.map((visit) => ask("group", { run: visit.run.key, split, step: visit.step, group_id: visit.group_id })));
    const isNew = detail.show([id, split, all.length, open.map((visit) => visit.name)], () => {
      if (!groups.length) return h("p.finding", {}, "No prompt matches.");
      return [
        promptHeader(run, groups),
        h("p", {}, h("b", {}, "Samples solved at each visit "), h("small", {}, "Click one to read it. Shift-click to compare.")),
        runs.map((one) => timeline(id, one, all.filter((visit) => visit.run === one), open)),
        h("div.columns", {}, open.map((visit, i) =>
          h("section", {}, h("h3.visit", {}, comparing() && runName(visit.run), `Step ${visit.step}`), sampleCards(visit.run, groups[i])),
        )),
      ];
    });
    if (isNew && !isRefresh && detail.getBoundingClientRect().top < 0) detail.scrollIntoView();
  }

  return { element, update };
}

const isReadable = (visit) => !REPORT || visit.packed;

// Those in the URL. Otherwise the first and last of a lone run, or the last of each of several.
function openVisits(run, visits) {
  const readable = visits.filter(isReadable);
  const chosen = readable.filter((visit) => route().getAll("visit").includes(visit.name));
  if (chosen.length) return chosen;
  const lasts = runs.map((one) => readable.findLast((visit) => visit.run === one));
  return distinct(comparing() ? lasts : [readable[0], ...lasts]).filter(Boolean);
}

function timeline(id, run, visits, open) {
  const buttons = visits.map((visit) => {
    const [solved, scored] = [visit.solved.filter(Boolean).length, visit.rewards.filter((reward) => reward != null).length];
    const onclick = ({ shiftKey }) => {
      const others = shiftKey ? open.filter((one) => one !== visit) : [];
      location.hash = here({ prompt: id, visit: [...others, ...(shiftKey && open.includes(visit) ? [] : [visit])].map((one) => one.name) });
    };
    const attributes = {
      onclick,
      style: { "--solved": solved / (scored || 1) },
      title: isReadable(visit) ? `Mean reward ${number(scored ? sum(visit.rewards) / scored : null)}` : "Its samples are not in this file",
      disabled: !isReadable(visit),
      "aria-pressed": String(open.includes(visit)),
    };
    return h("button", attributes, h("small", {}, `step ${visit.step}`), `${solved}/${scored}`);
  });
  return buttons.length > 0 && h("div.timeline", {}, comparing() && runName(run), h("div.visits", {}, buttons));
}

function verdictShares(run, split, verdicts = {}) {
  const parts = Object.entries(VERDICTS).map(([verdict, [label, paint]]) => [label, verdicts[verdict] ?? 0, paint, here({ ...NO_PROMPT, offset: null, verdict })]);
  return [
    h("div.title", {},
      h("h3", {}, comparing() && runName(run), counted(sum(Object.values(verdicts)), `${split} prompt`)),
      h("small", {}, "Solved means the full score. Newly solved: by no sample at the prompt's first visit, but by one at its last."),
    ),
    shareBar(parts, count),
    selectionNote(run),
  ];
}

function promptList({ rows, total }) {
  const titles = titlesOf(rows);
  const items = rows.map((row, i) => {
    const [label, paint] = VERDICTS[row.verdict];
    const href = here({ ...NO_PROMPT, prompt: row.prompt_id });
    return h("a.item", { href }, h("span.question", {}, titles[i]), h("small", {}, h("span", {}, swatch(paint), label), counted(row.visit_count, "visit")));
  });
  return [h("div.items", {}, items), pager(total, "prompt", NO_PROMPT)];
}
