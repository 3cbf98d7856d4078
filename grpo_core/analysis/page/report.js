// The page's sections, in order.

const TIME_PARTS = {
  trainer_waiting_for_data: "Waiting for samples",
  training: "Training",
  weight_sync: "Weight sync",
  evaluate: "Evaluation",
  checkpoint: "Checkpoints",
  export: "Export",
};
const HEADLINES = [
  ["Reward", "reward", number],
  ["Solved in training", "pass_1", percent],
  ["Held-out pass@1", "eval_pass_1", percent],
  ["Response tokens", "length", number],
  ["Cut off", "truncated", percent],
  ["Loss", "loss", number],
  ["Held-out loss", "eval_loss", number],
  ["Chosen ranked first", "accuracy", percent],
  ["Held-out ranking", "eval_accuracy", percent],
].filter(([, key]) => RUNS.some((run) => run.ends[key]));

// Labels for the curves whose keys start with `prefix`.
function family(prefix) {
  const keys = new Set(RUNS.flatMap((run) => Object.keys(run.curves).filter((key) => key.startsWith(prefix))));
  return Object.fromEntries([...keys].sort().map((key) => [key, key.slice(prefix.length) || "no verifier"]));
}

function change(run, key, format) {
  if (!run.ends[key]) return "–";
  const [first, last] = run.ends[key].map(format);
  return run.curves[key][0].length > 1 ? [h("span.before", {}, `${first} → `), last] : last;
}

function overview() {
  const steps = (run) => (run.steps && run.steps < run.planned_steps ? `${count(run.steps)} of ${count(run.planned_steps)}` : count(run.steps));
  const [run] = RUNS;
  const facts = [run.model, `${steps(run)} steps`, `${count(run.samples)} samples`, `${number(run.tokens)} tokens`];
  const started = typeof run.started === "string" && `started ${run.started.slice(0, 16).replace("T", " ")} UTC`;
  const summary = COMPARING
    ? table(
        ["Run", "Steps", "Samples", ...HEADLINES.map(([label]) => label)],
        RUNS.map((one) => [runName(one), steps(one), count(one.samples), ...HEADLINES.map(([, key, format]) => change(one, key, format))]),
      )
    : [
        h("p.note", {}, [...facts, started].filter(Boolean).join(" · ")),
        h("div.tiles", {}, HEADLINES.map(([label, key, format]) => h("div.card", {}, h("small", {}, label), h("b", {}, change(run, key, format))))),
      ];
  const findings = RUNS.flatMap((one) =>
    one.findings.map(({ title, text, chart: key }) => {
      const figure = () => document.querySelector(`figure[data-curves~="${key}"]`);
      const onclick = () => {
        figure()?.scrollIntoView({ block: "center" });
        figure()?.animate({ boxShadow: ["0 0 0 3px #e8802b", "0 0 0 3px transparent"] }, 2500);
      };
      return h("button.finding", { onclick }, COMPARING && runName(one), h("b", {}, `${title}. `), text);
    }),
  );
  return [
    summary,
    h("p.note", {}, "Arrows go from the first fifth of the steps to the last, or from the first evaluation to the last."),
    RUNS.filter((one) => one.imported).map((one) => h("p.note", {}, `${one.name} comes from imported traces, which hold only the samples trained on.`)),
    RUNS.filter((one) => one.origin).map((one) => h("p.note", {}, `${one.name} ${one.origin}.`)),
    findings.length ? findings : h("p.calm", {}, RUNS.some((one) => one.samples) ? "No warnings." : "No samples are stored yet."),
  ];
}

function curves() {
  const k = (split) => {
    const sizes = new Set(RUNS.map((run) => run.k[split]).filter(Boolean));
    return sizes.size === 1 ? [...sizes][0] : "k";
  };
  const passes = { pass_1: "pass@1", eval_pass_1: "held-out pass@1", pass_k: `pass@${k("training")}` };
  if (k("held-out") !== 1) passes.eval_pass_k = `held-out pass@${k("held-out")}`;
  const parts = family("part:");
  const shares = { format: percent };
  const onchange = (event) => {
    smoothing = event.target.checked;
    for (const redraw of redraws) redraw();
  };
  const averaged = RUNS.some((run) => run.averaged) && "Each point is the mean of neighbouring steps. ";
  return [
    h("p.note", {}, averaged, "Click a legend to hide or show its line. ", h("label", {}, h("input", { type: "checkbox", checked: smoothing, onchange }), "Smooth")),
    h("div.charts", {},
      chart("Loss", "Mean over tokens, or over pairs.", { loss: "training", eval_loss: "held-out" }),
      RUNS.some((run) => run.curves.teacher_kl) && chart("Parts of the loss", "Nats a token.", { teacher_kl: "KL to the teacher", cross_entropy: "cross-entropy" }),
      chart("The teacher's top tokens", "Their share of its probability.", { top_k_mass: "share" }, shares),
      chart("Ranking", "Pairs whose chosen side has the higher reward.", { accuracy: "training", eval_accuracy: "held-out" }, shares),
      chart("Implicit rewards", "Beta times the gain in logprob.", { chosen: "chosen", rejected: "rejected" }),
      chart("Learning rate", "Of each update.", { learning_rate: "rate" }),
      chart("Reward", "Mean of every sample drawn, filtered or not.", { reward: "training", eval_reward: "held-out" }),
      chart("pass@k", "Prompts with the full score in any of k samples.", passes, shares),
      chart("Response length", "Mean tokens.", { length: "all", eval_length: "held-out", length_solved: "solved", length_unsolved: "unsolved" }),
      chart("Entropy", "Nats a token. The estimate is minus the mean logprob.", { entropy: "learner", surprisal: "estimate from samples" }),
      chart("Diversity", "0: a group's responses are equal. 1: they share no phrase.", { diversity: "diversity" }),
      chart("Truncation", "Responses that hit the length limit.", { truncated: "cut off" }, shares),
      chart("Filtered samples", "Left out of the loss, by reason.", { tied_solved: "tied, solved", tied_unsolved: "tied, unsolved", masked: "truncated", error: "error" }, shares),
      chart("Reward against length", "Their correlation within groups.", { length_correlation: "correlation" }),
      Object.keys(parts).length > 2 && chart("Parts of the reward", "Mean of the samples that have each part.", parts),
      chart("KL to the reference", "Nats a token.", { kl: "KL" }),
      chart("Logprob gap", "Between engine and learner, with the policy's lag.", { gap: "mean" }),
      chart("Policy lag", "Steps between sampling a token and training on it.", { lag: "mean", lag_max: "largest" }),
      chart("Gradient norm", "Before clipping.", { grad_norm: "norm" }),
      RUNS.some((run) => run.curves.clipped?.[1].some(Boolean)) && chart("Clipping", "Tokens whose ratio was clipped.", { clipped: "clipped" }, shares),
    ),
  ];
}

function episodes() {
  const reported = Object.entries(family("env:")).map(([key, name]) =>
    chart(name, "The mean of what the environment reported last.", { [key]: "training", [`eval_${key}`]: "held-out" }),
  );
  const charts = [
    ...reported,
    chart("Calls", "In an episode, by function.", family("calls:")),
    chart("Failed calls", "By function.", family("failures:"), { format: percent }),
    chart("Seconds a call", "By function.", family("call_seconds:")),
  ].filter(Boolean);
  return charts.length > 0 && h("div.charts", {}, charts);
}

function time() {
  const bars = RUNS.filter((run) => run.seconds.total).map((run) => {
    const parts = Object.entries(TIME_PARTS).map(([key, label], index) => [label, run.seconds[key] ?? 0, colour(index)]);
    const other = run.seconds.total - parts.reduce((sum, [, seconds]) => sum + seconds, 0);
    const heading = h("h3", {}, COMPARING && runName(run), `${duration(run.seconds.total)} in steps`);
    return h("div.card.shares", {}, heading, shareBar([...parts, ["Other", other, colour(9)]], duration));
  });
  const waits = { "time:trainer_waiting_for_data": "learner for samples", "time:generation_waiting_for_trainer": "engines for work", "time:score": "step for scores" };
  return bars.length > 0 && [
    bars,
    h("div.charts", {},
      chart("Seconds a step", "With any evaluation or checkpoint.", { "time:total": "whole step", "time:training": "training", "time:weight_sync": "weight sync" }),
      chart("Who waits", "Seconds a step.", waits),
      chart("Speed", "Response tokens a second.", { speed: "tokens/s" }),
      chart("Speed", "Tokens a second, prompts included.", { training_speed: "tokens/s" }),
    ),
  ];
}

function datasets() {
  const rows = RUNS.flatMap((run) =>
    run.datasets.map((set) => [
      ...(COMPARING ? [runName(run)] : []),
      set.dataset || "no verifier",
      set.split,
      count(set.samples),
      [h("span.before", {}, `${number(set.ends[0])} → `), number(set.ends[1])],
      percent(set.scored ? set.solved / set.scored : null),
      number(set.tokens / set.samples),
      percent(set.truncated / set.samples),
      set.split === "training" ? percent(set.trained / set.samples) : "–",
    ]),
  );
  const headings = [...(COMPARING ? ["Run"] : []), "Data set", "Split", "Samples", "Reward", "Solved", "Tokens", "Cut off", "Trained on"];
  const names = Object.entries(family("dataset:"));
  const charts = names.length > 1 && names.map(([key, name]) => chart(name, "Mean reward in training.", { [key]: "reward" }));
  return rows.length > 0 && [table(headings, rows, 2 + COMPARING), charts && h("div.charts", {}, charts)];
}

function prompts() {
  const bars = RUNS.flatMap((run) =>
    ["training", "held-out"].map((split) => {
      const total = (verdict) => run.verdicts.find((row) => row[0] === split && row[1] === verdict)?.[2] ?? 0;
      const parts = Object.entries(VERDICTS).map(([verdict, [label, paint]]) => [label, total(verdict), paint]);
      const all = parts.reduce((sum, [, amount]) => sum + amount, 0);
      const heading = h("h3", {}, COMPARING && runName(run), `${count(all)} ${split} prompts`);
      return all > 0 && h("div.card.shares", {}, heading, shareBar(parts, count));
    }),
  );
  const notes = RUNS.flatMap((run) => [
    run.groups_shown < run.groups &&
      `To stay under 15 MB, this report has a sample of ${run.name}: ${count(run.groups_shown)} of its ${count(run.groups)} groups, ` +
        "drawn evenly from each verdict and data set. The curves and counts cover them all.",
    !run.has_text && `${run.name} has no tokenizer, so its tokens are shown as ids.`,
  ]);
  return bars.some(Boolean) && [
    h("p.note", {}, "Solved means the full score. Newly solved: by no sample at the prompt's first visit, but by one at its last."),
    h("div.halves", {}, bars),
    notes.filter(Boolean).map((note) => h("p.note", {}, note)),
    promptBrowser(),
  ];
}

function settings() {
  const matters = (name) => (COMPARING ? new Set(RUNS.map((run) => run.settings[name][0])).size > 1 : !RUNS[0].settings[name][1]);
  const rows = Object.keys(RUNS[0].settings).filter(matters).map((name) => [name, ...RUNS.map((run) => h("code", {}, run.settings[name][0]))]);
  return [
    h("p.note", {}, COMPARING ? "Those that differ between the runs." : "Those that differ from the defaults."),
    table(["Setting", ...(COMPARING ? RUNS.map(runName) : ["Value"])], rows, Infinity),
  ];
}

const sections = Object.entries({ Overview: overview(), Curves: curves(), Episodes: episodes(), Time: time(), "Data sets": datasets(), Prompts: prompts(), Settings: settings() })
  .filter(([, content]) => content)
  .map(([title, content]) => ({ title, content, id: title.toLowerCase().replace(" ", "-") }));
const heading = (title) => (title === "Overview" ? h("h1", {}, COMPARING ? `${RUNS.length} runs compared` : RUNS[0].name) : h("h2", {}, title));
document.body.append(
  h("nav", {}, h("b", {}, "grpo-flow"), sections.map(({ title, id }) => h("a", { href: `#${id}` }, title)), COMPARING && h("span.runs", {}, RUNS.map(runName))),
  h("main", {}, sections.map(({ title, content, id }) => h("section", { id }, heading(title), content))),
  tip,
);
