// The page for reading: the groups of one step, or those that match a search, with how often they match by step.

const TESTS = ["q", "status", "min_reward", "max_reward", "min_tokens", "max_tokens"];
const SCOPES = ["dataset", "verifier", "first_step", "last_step"];
const STATUS_OPTIONS = {
  "": "Any status",
  solved: "Solved",
  unsolved: "Not solved",
  cut_off: "Cut off",
  failed_call: "With a failed call",
  trained: "Trained on",
  zero_std: "Tied, not trained on",
  truncated: "Masked",
  error: "No reward",
};
const isGiven = (names) => !REPORT && names.some((name) => route().get(name));
const hasSamples = () => !REPORT || runs.some((run) => run.prompts.length);

function readableSteps(run, split) {
  if (!REPORT) return run.stored[split];
  const visits = run.prompts.filter((prompt) => prompt.split === split).flatMap((prompt) => prompt.visits);
  return distinct(visits.filter((visit) => visit.packed).map((visit) => visit.step)).sort((a, b) => a - b);
}

// Null means all steps. With nothing chosen or searched for, it is the latest.
function openStep() {
  const run = runInHand();
  return numberAt("step") ?? (isGiven([...TESTS, ...SCOPES]) ? null : (readableSteps(run, splitInHand(run)).at(-1) ?? null));
}

function samplesPage() {
  const [controls, trend, stepper, list, detail] = ["div.card.controls", "div.trend", "div.stepper", "div.list", "div.detail"].map(region);
  const element = h("div.page", {}, h("section", {}, controls, trend, h("div.browser", {}, h("aside.card", {}, stepper, list), detail)));
  let latest; // the step that opened because it was the latest, which a refresh must not take from the reader

  async function update(isRefresh) {
    const run = runInHand();
    const split = splitInHand(run);
    if (isRefresh && latest != null && latest !== openStep()) history.replaceState(null, "", here({ step: latest }));
    const step = openStep();
    latest = numberAt("step") == null ? step : null;
    const names = REPORT ? ["dataset"] : [...TESTS, ...SCOPES, "is_pattern", "match_case"];
    const filter = { split, ...Object.fromEntries(names.map((name) => [name, route().get(name)])) };

    controls.show([run.key, split, run.datasets.map((set) => [set.dataset, set.verifier])], () => sampleControls(run, split));
    syncControls(controls, isRefresh);
    controls.hidden = !controls.childElementCount;
    stepper.show([location.hash, step, readableSteps(run, split).length], () => stepControls(run, split, step));
    let isPartial = false;
    if (isGiven(TESTS)) {
      const found = [];
      for (const one of runs) found.push(await ask("matches", { run: one.key, ...filter }));
      isPartial = found.some(isBeingRead);
      trend.show([filter, run.key, found], () => matchCharts(run, split, found));
    } else {
      trend.show([run.key, split, runs.map((one) => [one.read, one.status.step])], () => [stepChart(run, split), selectionNote(run)]);
    }
    for (const drawn of Object.values(Chart.instances)) drawn.draw(); // to move the mark of the open step

    const page = await ask("groups", { run: run.key, ...filter, step, offset: numberAt("offset") ?? 0 });
    const isChosen = (row) => row.group_id === numberAt("group") && row.step === (numberAt("at") ?? step);
    const found = numberAt("group") == null ? page.rows[0] : page.rows.find(isChosen);
    list.show([run.key, filter, step, page], () => groupList(run, page, step));
    for (const [i, item] of list.querySelectorAll("a.item").entries()) item.href = groupLink(page.rows[i], step);
    markChosen(list, page.rows.indexOf(found));
    const place = found ?? (numberAt("group") != null && { step: numberAt("at") ?? step, group_id: numberAt("group") });
    if (!place) {
      detail.show([step, page.total], () => h("p.finding", {}, emptyReason(step)));
      return isPartial;
    }
    const group = await ask("group", { run: run.key, split, step: place.step, group_id: place.group_id });
    const follow = pageLink("prompts", { ...asInHand(run), split, prompt: group.prompt_id });
    const isNew = detail.show([location.hash, place.step, place.group_id], () => [
      h("div.title", {}, h("h2", {}, `${split === "training" ? "Step" : "Evaluation at step"} ${place.step}, group ${place.group_id}`), run.is_sampled && h("a", { href: follow }, "Follow this prompt through training")),
      promptHeader(run, [group]),
      sampleCards(run, group, { found, widens: true }),
    ]);
    if (isNew && !isRefresh) {
      scrollToMatches(detail);
      if (detail.querySelector(".wide")) detail.querySelector(".wide").scrollIntoView({ block: "start" });
      else if (detail.getBoundingClientRect().top < 0) detail.scrollIntoView();
    }
    return isPartial;
  }

  const clear = () => [trend, list, detail].forEach((part) => part.show(null, () => []));
  return { element, update, clear };
}

const UNCHOSEN = { group: null, at: null, sample: null };
const groupLink = (row, step) => here({ ...UNCHOSEN, step, group: row.group_id, at: step == null ? row.step : null });

function emptyReason(step) {
  if (isGiven([...TESTS, ...SCOPES])) return step == null ? "No sample matches." : `No sample of step ${step} matches.`;
  return step == null ? "No samples are stored yet." : `This file holds no group of step ${step}. The arrows go to the nearest steps that it has.`;
}

function sampleControls(run, split) {
  const resets = [...Object.keys(UNCHOSEN), "offset"];
  if (REPORT) return scopeMenus(run, split, resets);
  const range = (label, low, high, more = []) =>
    h("span.range", {}, label, control("input", low, `${label} from`, { type: "number", step: "any", placeholder: "from" }, [...resets, ...more]),
      control("input", high, `${label} to`, { type: "number", step: "any", placeholder: "to" }, [...resets, ...more]));
  const toggle = (name, label) => h("label", {}, control("input", name, null, { type: "checkbox" }, resets), label);
  const verifiers = distinct(run.datasets.filter((set) => set.split === split).map((set) => set.verifier));
  return [
    h("div.row", {},
      control("input", "q", "Search the answers", { type: "search", maxlength: 1000, placeholder: "Search every answer, and press Enter" }, [...resets, "step"]),
      toggle("is_pattern", "Pattern"),
      toggle("match_case", "Match case"),
    ),
    h("div.row", {},
      scopeMenus(run, split, resets),
      menu("verifier", "Verifier", [["", "Any verifier"], ...verifiers.filter(Boolean).map((name) => [name, name])], resets),
      run.is_sampled && [menu("status", "Status", Object.entries(STATUS_OPTIONS), resets), range("Reward", "min_reward", "max_reward")],
      range("Tokens", "min_tokens", "max_tokens"),
      range("Steps", "first_step", "last_step", ["step"]),
      h("a.clear", { href: pageLink("samples", asInHand(run)) }, "Clear"),
    ),
  ];
}

function stepControls(run, split, step) {
  const steps = readableSteps(run, split);
  const to = (target) => target !== undefined && here({ ...UNCHOSEN, offset: null, step: target });
  const onchange = ({ target }) => (location.hash = to(target.value ? (leastBy(steps, (one) => Math.abs(one - target.value)) ?? null) : null));
  return [
    h("label", {}, "Step ", h("input", { type: "number", min: 0, value: step, placeholder: "all", "aria-label": "Step", onchange })),
    h("a.button", { "aria-label": "Previous step", href: step != null && to(steps.findLast((one) => one < step)) }, "‹"),
    h("a.button", { "aria-label": "Next step", href: step != null && to(steps.find((one) => one > step)) }, "›"),
    step != null && isGiven([...TESTS, ...SCOPES]) && h("a.all", { href: to(null) }, "All steps"),
  ];
}

// Its clicks keep the search.
function searchChart(title, help, labels, options) {
  const linkTo = (line, step) => {
    const nearest = leastBy(line.run.stored[splitInHand(line.run)], (stored) => Math.abs(stored - step));
    return here({ ...UNCHOSEN, ...asInHand(line.run), offset: null, step: nearest });
  };
  return chart(title, help, labels, { linkTo, marksOpenStep: true, ...options });
}

function stepChart(run, split) {
  const [title, key] = !run.is_sampled ? ["Loss", "loss"] : split === "training" ? ["Reward", "reward"] : ["Held-out reward", "eval_reward"];
  return searchChart(title, "Click a point to read that step.", { [key]: title.toLowerCase() });
}

// `found` has each run's answer to "matches".
function matchCharts(run, split, found) {
  const prefix = split === "training" ? "" : "eval_";
  const curvesOf = (one) => {
    const { rows } = found[runs.indexOf(one)];
    const curve = (height) => {
      const known = rows.filter((row) => height(row) != null);
      return [known.map((row) => row.step), known.map(height)];
    };
    return { [`${prefix}share`]: curve((row) => row.matches / row.samples), [`${prefix}match`]: curve((row) => row.reward), [`${prefix}other`]: curve((row) => row.other_reward) };
  };
  const { rows, read } = found[runs.indexOf(run)];
  const [matches, samples] = ["matches", "samples"].map((name) => sum(rows.map((row) => row[name])));
  const first = rows.find((row) => row.matches);
  const isWhole = read[0] === read[1];
  return [
    h("p.result", {},
      comparing() && runName(run),
      h("b", {}, `${count(matches)} of ${counted(samples, "sample")} ${matches === 1 ? "matches" : "match"}`),
      samples > 0 && ` (${percent(matches / samples)})`,
      first && isWhole && [", first at ", h("a", { href: here({ ...UNCHOSEN, offset: null, step: first.step }) }, `step ${first.step}`)],
      isWhole ? "." : [" so far. ", h("span.tag", {}, `${count(read[0])} of ${count(read[1])} steps are ready to search`)],
    ),
    h("div.halves", {},
      searchChart("Share that match", "Of each step's samples. Click a point to read them.", { [`${prefix}share`]: "match" }, { curvesOf, format: percent }),
      searchChart("Their reward", "Against that of the others.", { [`${prefix}match`]: "those that match", [`${prefix}other`]: "the others" }, { curvesOf }),
    ),
  ];
}

function groupList(run, { rows, total }, step) {
  const titles = titlesOf(rows);
  const items = rows.map((row, i) => {
    const [before, match, after] = row.excerpts?.find(Boolean) ?? [];
    return h("a.item", {},
      h("span.question", {}, titles[i]),
      match != null && h("span.excerpt", {}, before.length > 24 && "…", before.slice(-24), h("mark", {}, match), after),
      h("small", {}, run.is_sampled && outcomes(row), step == null ? `step ${row.step}` : `group ${row.group_id}`),
    );
  });
  return [h("div.items", {}, items), pager(total, "group", UNCHOSEN)];
}
