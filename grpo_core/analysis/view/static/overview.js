// The page that says how a run is going, or how several compare.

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
  ["Held-out pass@1", "eval_pass_1", percent, Math.max],
  ["Held-out reward", "eval_reward", number, Math.max],
  ["Response tokens", "length", number],
  ["Cut off", "truncated", percent],
  ["Loss", "loss", number],
  ["Held-out loss", "eval_loss", number, Math.min],
  ["Chosen ranked first", "accuracy", percent],
  ["Held-out ranking", "eval_accuracy", percent, Math.max],
];

function overviewPage() {
  const element = region("div.page");
  const draw = () => {
    const sections = Object.entries({ Curves: curves(), Episodes: episodes(), "Data sets": datasets(), Time: time() }).filter(([, content]) => content);
    return [
      h("section", {}, comparing() ? comparison() : headline(runs[0]), notes(), findings()),
      sections.map(([title, content]) => h("section", { "aria-label": title }, h("h2", {}, title), content)),
    ];
  };
  const update = () => void element.show([route().get("raw"), REPORT ? null : runs], draw);
  return { element, update };
}

// Labels for the curves whose keys start with `prefix`.
function family(prefix) {
  const keys = distinct(runs.flatMap((run) => Object.keys(run.curves).filter((key) => key.startsWith(prefix))));
  return Object.fromEntries(keys.sort().map((key) => [key, key.slice(prefix.length)]));
}

function change(ends, format) {
  if (!ends) return "–";
  return [ends.first != null && h("span.before", {}, `${format(ends.first)} → `), format(ends.last)];
}

// The best of the evaluations, if the last is not that.
function bestOf(run, key, format, better) {
  const [steps, values] = run.curves[key];
  const best = better(...values);
  return format(best) !== format(values.at(-1)) && `best ${format(best)}, at step ${steps[values.indexOf(best)]}`;
}

function progress({ step, total_steps, seconds_left }) {
  const steps = step < total_steps ? `${count(step)} of ${count(total_steps)} steps` : counted(step, "step");
  return seconds_left == null ? steps : `${steps}, about ${duration(seconds_left)} left`;
}

function headline(run) {
  const { status } = run;
  const facts = [run.model, progress(status), counted(run.samples, "sample"), `${(run.tokens < 1e4 ? count : number)(run.tokens)} tokens`];
  if (/^\d{4}-/.test(status.started)) facts.push(`started ${moment(status.started)}`);
  const tiles = HEADLINES.filter(([, key]) => run.ends[key]).map(([label, key, format, better]) => {
    const { first, count: steps } = run.ends[key];
    const alone = `at step ${run.curves[key][0][0]}${status.state === "running" ? ", the only one so far" : ""}`;
    const ends = better ? bestOf(run, key, format, better) || "first and latest evaluation" : steps > 1 ? `first and latest ${steps} steps` : "first and latest step";
    return h("div.card", {}, h("small", {}, label), h("b", {}, change(run.ends[key], format)), h("small", {}, first == null ? alone : ends));
  });
  return [
    h("div.title", {}, h("h1", {}, run.name), statePill(status.state)),
    h("p.note", {}, facts.filter(Boolean).join(" · ")),
    status.state === "running" && h("progress", { value: status.step, max: status.total_steps || 1 }),
    tiles.length > 0 && h("div.tiles", {}, tiles),
  ];
}

function comparison() {
  const shown = HEADLINES.filter(([, key]) => runs.some((run) => run.ends[key]));
  const cell = (run, [, key, format, better]) => [change(run.ends[key], format), better && run.ends[key] && h("small.under", {}, bestOf(run, key, format, better))];
  const rows = runs.map((run) => [runName(run), statePill(run.status.state), progress(run.status), ...shown.map((column) => cell(run, column))]);
  const names = differingSettings();
  const listed = names.slice(0, 8).join(", ") + (names.length > 8 ? `, and ${names.length - 8} more` : "");
  return [
    h("div.title", {}, h("h1", {}, `${runs.length} runs compared`)),
    table(["Run", "State", "Progress", ...shown.map(([label]) => label)], rows, 3),
    h("p.note", {}, "Arrows go from the first steps to the latest. ", names.length ? ["The runs differ in ", h("a", { href: pageLink("settings") }, listed), "."] : "The runs have the same settings, data and code."),
  ];
}

function notes() {
  const ofRun = (run) => [
    run.imported && `${run.name} comes from imported traces, which hold only the samples trained on.`,
    run.origin && `${run.name} ${run.origin}.`,
    changedSteps(run).length > 0 && [
      `At step ${changedSteps(run).join(", ")}, which the charts mark with a dashed line, ${run.name} changed its `,
      h("a", { href: pageLink("settings") }, Object.keys(run.settings).filter((name) => run.settings[name].values.length > 1).join(", ")), ".",
    ],
    !REPORT && !comparing() && run.rescores.length > 0 && [
      "Compare with a rescore:", run.rescores.map((name) => [" ", h("a", { href: here({ run: [run.key, `${run.key}/rescored/${name}`] }) }, name)]),
    ],
  ];
  const written = REPORT && runs.some((run) => run.status.state === "running") && `This is how things stood at ${moment(REPORT.written)}, while training went on.`;
  return [written, ...runs.flatMap(ofRun)].filter(Boolean).map((note) => h("p.note", {}, note));
}

function findings() {
  const box = (kind, run, title, text, ...links) =>
    h(`div.finding.${kind}`, {}, h("p", {}, comparing() && runName(run), h("b", {}, `${title}. `), withCode(text)), links);
  const ofRun = (run) => {
    const { state, reason, step } = run.status;
    const hasEndedEarly = state !== "running" && (state !== "finished" || reason);
    const ending = hasEndedEarly && `The run ${state} after ${counted(step, "step")}`;
    const ended = ending && box(state, run, ending, reason ?? "");
    if (ended && state !== "finished" && run.resume && !comparing()) ended.firstChild.append(h("small.under", {}, "To go on: ", h("code", {}, run.resume)));
    return [
      ended,
      run.gaps.map((gap) => box("warning", run, "The run folder is not whole", gap)),
      run.findings.map(({ title, text, chart: key, step: at }) =>
        box("warning", run, title, text,
          run.curves[key] && h("button.link", { onclick: () => revealChart(key) }, "Show the curve"),
          at != null && hasSamples() && run.steps > 0 && readLink(run, key.startsWith("eval_") ? "held-out" : "training", at),
        ),
      ),
    ];
  };
  const found = runs.map(ofRun).flat(2).filter(Boolean);
  if (found.length || runs.some(isBeingRead)) return found;
  if (!runs.some((run) => run.samples)) return h("p.finding", {}, "No samples are stored yet.");
  if (!runs.some((run) => run.steps)) return []; // the checks are of training
  const isEarly = runs.some((run) => !run.has_trends);
  return h("p.finding", {}, "None of the checks found a problem", isEarly ? ", but there are too few steps to judge a trend." : ".");
}

function readLink(run, split, step) {
  const isHeldOut = split === "held-out" && run.stored[split].includes(step);
  const text = isHeldOut ? "Read that evaluation" : `Read step ${Math.min(step, run.stored.training.at(-1))}`;
  return h("a", { href: stepLink(run, isHeldOut ? split : "training", step) }, text);
}

// Sets a message's flags, and the commands that it has in backticks, as code.
const withCode = (text) => text.split(/(`[^`]+`|(?<= )--\w+)/).map((part, i) => (i % 2 ? h("code", {}, part.replaceAll("`", "")) : part));

function revealChart(key) {
  const figure = [...document.querySelectorAll("figure")].find(({ dataset }) => JSON.parse(dataset.curves).includes(key));
  figure?.scrollIntoView({ block: "center" });
  figure?.animate({ boxShadow: ["0 0 0 3px #e8802b", "0 0 0 3px transparent"] }, 2500);
}

function curves() {
  if (!runs.some((run) => run.steps)) return false;
  const k = (split) => {
    const sizes = distinct(runs.map((run) => run.k[split]).filter(Boolean));
    return sizes.length === 1 ? sizes[0] : "k";
  };
  const passes = { pass_1: "pass@1", eval_pass_1: "held-out pass@1", pass_k: `pass@${k("training")}` };
  if (k("held-out") !== 1) passes.eval_pass_k = `held-out pass@${k("held-out")}`;
  const parts = family("part:");
  const shares = { format: percent };
  const isEverUsed = (key) => runs.some((run) => run.curves[key]?.[1].some(Boolean));
  const isRaw = route().get("raw");
  return [
    h("p.note", {},
      hasSamples() && "Click any point to read that step's samples. ",
      runs.some((run) => run.averaged) && "Each point is the mean of neighbouring steps. ",
      runs.some((run) => run.steps >= SMOOTH_FROM) && [!isRaw && "Bold lines are smoothed. ", h("a", { href: here({ raw: isRaw ? null : 1 }) }, isRaw ? "Smooth them" : "Show them as they are")],
    ),
    h("div.charts", {},
      chart("Loss", "Mean over tokens, or over pairs.", { loss: "training", eval_loss: "held-out" }),
      runs.some((run) => run.curves.teacher_kl) && chart("Parts of the loss", "Nats a token.", { teacher_kl: "KL to the teacher", cross_entropy: "cross-entropy" }),
      chart("The teacher's top tokens", "Their share of its probability.", { top_k_mass: "share" }, shares),
      chart("Ranking", "Pairs whose chosen side has the higher reward.", { accuracy: "training", eval_accuracy: "held-out" }, shares),
      chart("Implicit rewards", "Beta times the gain in logprob.", { chosen: "chosen", rejected: "rejected" }),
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
      isEverUsed("lag_max") && chart("Policy lag", "Steps between sampling a token and training on it.", { lag: "mean", lag_max: "largest" }),
      chart("Learning rate", "Of each update.", { learning_rate: "rate" }),
      chart("Gradient norm", "Before clipping.", { grad_norm: "norm" }),
      isEverUsed("clipped") && chart("Clipping", "Tokens whose ratio was clipped.", { clipped: "clipped" }, shares),
    ),
  ];
}

function episodes() {
  const reported = Object.entries(family("env:")).map(([key, name]) =>
    chart(name, "The mean of what the environment reported last.", { [key]: "training", [`eval_${key}`]: "held-out" }),
  );
  const charts = [
    ...reported,
    chart("The agent's episodes", "Mean of each.", { agent_calls: "calls to the policy", agent_segments: "segments" }),
    chart("Failed episodes", "The agent raised after the policy's mistake.", { agent_failure_rate: "failed" }, { format: percent }),
    chart("Calls", "In an episode, by function.", family("calls:")),
    chart("Failed calls", "By function.", family("failures:"), { format: percent }),
    chart("Seconds a call", "By function.", family("call_seconds:")),
  ].filter(Boolean);
  return charts.length > 0 && h("div.charts", {}, charts);
}

function time() {
  const bars = runs.filter((run) => run.seconds.total).map((run) => {
    const parts = Object.entries(TIME_PARTS).map(([key, label], index) => [label, run.seconds[key] ?? 0, colour(index)]);
    const other = run.seconds.total - parts.reduce((sum, [, seconds]) => sum + seconds, 0);
    const heading = h("h3", {}, comparing() && runName(run), `${duration(run.seconds.total)} in steps`);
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
  const sets = runs.flatMap((run) => run.datasets.map((set) => ({ run, ...set })));
  const rows = sets.map(({ run, dataset, verifier, split, samples, ends }) => [
    ...(comparing() ? [runName(run)] : []),
    h("span", { title: dataset }, datasetName(dataset)),
    verifier || "none",
    split,
    count(samples),
    change(ends.reward, number),
    change(ends.solved, percent),
    change(ends.tokens, number),
    change(ends.cut_off, percent),
    split === "training" ? change(ends.trained, percent) : "–",
  ]);
  const headings = [...(comparing() ? ["Run"] : []), "Data set", "Verifier", "Split", "Samples", "Reward", "Solved", "Tokens", "Cut off", "Trained on"];
  const pairs = distinct(sets.filter((set) => set.rewards && set.split === "training").map((set) => JSON.stringify([set.dataset, set.verifier])));
  const charts = pairs.length > 1 && pairs.map(JSON.parse).map(([dataset, verifier]) => {
    const rewards = (run, split) => run.datasets.find((set) => set.dataset === dataset && set.verifier === verifier && set.split === split)?.rewards;
    const curvesOf = (run) => ({ dataset: rewards(run, "training"), eval_dataset: rewards(run, "held-out") });
    const help = verifier ? `Mean reward, with the verifier ${verifier}.` : "Mean reward.";
    return chart(datasetName(dataset), help, { dataset: "training", eval_dataset: "held-out" }, { curvesOf, fields: { dataset, verifier } });
  });
  return runs.some((run) => run.is_sampled) && rows.length > 0 && [
    h("p.note", {}, "Arrows go from the first steps to the latest, or from the first evaluation to the latest."),
    table(headings, rows, 3 + comparing()),
    charts && h("div.charts", {}, charts),
  ];
}
