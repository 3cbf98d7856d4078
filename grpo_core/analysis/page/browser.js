// The browser: a list of prompts, one prompt's visits across steps and runs, and one visit's samples.

const VERDICTS = {
  newly: ["Newly solved", "#3b6fe0"],
  lost: ["No longer solved", "#e8802b"],
  never: ["Never solved", "#d64545"],
  sometimes: ["Sometimes solved", "#9aa4b2"],
  always: ["Always solved", "#1fa37a"],
  unscored: ["Not scored", "#8662d9"],
};
const STATUSES = { zero_std: "tied: not trained", truncated: "masked", error: "no reward" };
const shade = (logprob) => `rgb(240 120 30 / ${(0.75 * (1 - Math.exp(logprob / 2))).toFixed(2)})`;

function promptBrowser() {
  const list = h("div.prompts");
  const detail = h("div.detail");
  const menu = (label, options) =>
    h("select", { "aria-label": label, onchange: refresh }, options.map(([value, text]) => h("option", { value }, text)));
  const distinct = (field) => [...new Set(RUNS.flatMap((run) => run.prompts.map((prompt) => prompt[field])))].sort();
  const choices = (field, label, text) => {
    const values = distinct(field).filter(Boolean);
    return fill(menu(label, [["", label], ...values.map((value) => [value, text(value)])]), { hidden: values.length < 2 }, []);
  };
  const runMenu = fill(menu("Run", RUNS.map((run, index) => [index, run.name])), { hidden: !COMPARING }, []);
  const filters = {
    verdict: choices("verdict", "Any verdict", (verdict) => VERDICTS[verdict][0]),
    split: choices("split", "Any split", String),
    dataset: choices("dataset", "Any data set", String),
  };
  const search = h("input", { type: "search", placeholder: "Search the prompts", "aria-label": "Search", oninput: refresh });

  function refresh() {
    const run = RUNS[runMenu.value];
    const words = search.value.toLowerCase();
    const order = (prompt) => Object.keys(VERDICTS).indexOf(prompt.verdict);
    const matches = run.prompts
      .filter((prompt) => Object.entries(filters).every(([field, { value }]) => !value || prompt[field] === value))
      .filter((prompt) => `${prompt.id} ${prompt.text}`.toLowerCase().includes(words))
      .sort((a, b) => order(a) - order(b) || b.visits.length - a.visits.length);
    const rows = matches.map((prompt) => {
      const [label, paint] = VERDICTS[prompt.verdict];
      const onclick = (event) => {
        list.querySelector("[aria-current]")?.removeAttribute("aria-current");
        event.currentTarget.setAttribute("aria-current", "true");
        showPrompt(detail, run, prompt);
      };
      const note = [label, prompt.split, prompt.dataset].filter(Boolean).join(" · ");
      return h("button", { onclick }, h("span.title", {}, prompt.title), h("small", {}, swatch(paint), note));
    });
    replace(list, rows).scrollTop = 0;
    if (rows.length) rows[0].click();
    else replace(detail, h("p.note", {}, "No prompt in this report matches."));
  }

  refresh();
  const controls = h("div.controls", {}, runMenu, Object.values(filters), search);
  return h("div.card.browser", {}, controls, list, detail);
}

function showPrompt(detail, chosenRun, prompt) {
  const groups = h("div.groups");
  const timelines = h("div.timelines");
  const views = new Map(); // by the button of each visit, in order
  const show = () => replace(groups, [...views].filter(([button]) => button.ariaPressed === "true").map(([, view]) => view()));
  for (const run of RUNS) {
    const visits = run.prompts.find((other) => other.id === prompt.id && other.split === prompt.split)?.visits;
    if (!visits) continue;
    const open = visits.filter((visit) => visit.samples);
    const buttons = visits.map((visit) => {
      const onclick = (event) => {
        const adds = !event.shiftKey || button.ariaPressed !== "true";
        if (!event.shiftKey) for (const other of views.keys()) other.ariaPressed = "false";
        button.ariaPressed = String(adds);
        show();
      };
      const button = h("button", {
        onclick,
        style: { "--solved": visit.solved / (visit.scored || 1) },
        title: visit.samples ? null : "Its samples did not fit in this report",
        disabled: !visit.samples,
        "aria-pressed": String(run === chosenRun && (visit === open[0] || visit === open.at(-1))),
      }, h("small", {}, `step ${visit.step}`), `${visit.solved}/${visit.scored}`);
      views.set(button, () => groupView(run, visit));
      return button;
    });
    timelines.append(h("div", {}, COMPARING && runName(run), h("div.visits", {}, buttons)));
  }
  const key = h("div.legend", {},
    h("span", {}, "Logprob ", [0, -0.5, -1, -2, -5].map((logprob) => h("code", { style: { background: shade(logprob) } }, ` ${logprob} `))),
    h("span", {}, h("code.tool", {}, " tool output ")),
    h("span", {}, h("span.version", {}, "v7"), " new weights from here on"),
  );
  replace(detail,
    h("pre.prompt", {}, prompt.text),
    h("p.note", {}, prompt.truth && ["Ground truth ", h("code", {}, prompt.truth), " · "], "prompt_id ", h("code", {}, prompt.id)),
    h("p", {}, h("b", {}, "Samples solved at each visit "), h("small", {}, "Click one to read it. Shift-click to compare.")),
    timelines, key, groups,
  ).scrollTop = 0;
  show();
}

function groupView(run, visit) {
  const samples = h("div.samples");
  unpack(visit.samples).then((group) => replace(samples, group.map(sampleCard)));
  return [h("h3", {}, COMPARING && runName(run), `Step ${visit.step}`), samples];
}

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function turnLine({ tokens, seconds, calls }) {
  const callText = (call) => `${call.name} ${number(call.seconds)} s, ${call.error ? `failed: ${call.error}` : `reward ${number(call.reward)}`}`;
  return h("li", {}, [`${count(tokens)} tokens in ${number(seconds)} s`, ...calls.map(callText)].join(" · "));
}

function sampleCard(sample) {
  const versions = new Map(sample.versions);
  const text = h("div.tokens", { onpointerleave: hideTip });
  let version;
  sample.pieces.forEach((piece, at) => {
    if (sample.left_out?.[0] === at) text.append(h("span.gap", {}, `${count(sample.left_out[1])} tokens left out`));
    const isTool = sample.tools.some(([start, end]) => start <= at && at < end);
    if (versions.has(at)) {
      version = versions.get(at);
      if (at) text.append(h("span.version", {}, `v${version}`));
    }
    const logprob = sample.logprobs[at];
    const token = isTool ? h("span.tool", {}, piece) : h("span", logprob ? { style: { background: shade(logprob) } } : {}, piece);
    text.append(Object.assign(token, { facts: { piece, logprob, isTool, version } }));
  });
  text.onpointermove = (event) => {
    if (!event.target.facts) return hideTip();
    const { piece, logprob, isTool, version } = event.target.facts;
    const odds = logprob == null ? "logprob unknown" : `logprob ${logprob} (${percent(Math.exp(logprob))})`;
    showTip(event, h("b", {}, JSON.stringify(piece)), h("div", {}, isTool ? "Written by a tool" : `${odds}, policy v${version}`));
  };

  const sign = sample.advantage > 0 ? "up" : sample.advantage < 0 ? "down" : "level";
  const tags = [sample.finish !== "stop" && "cut off", STATUSES[sample.status]].filter(Boolean);
  const parts = Object.entries(sample.parts).filter(([name]) => name !== "verifiable");
  return h(`article.${sign}`, {},
    h("header", {},
      h("b", {}, `Reward ${number(sample.reward)}`),
      h("span", {}, `advantage ${sample.advantage > 0 ? "+" : ""}${number(sample.advantage)} · ${count(sample.length)} tokens`),
      tags.map((tag) => h("span.tag", {}, tag)),
    ),
    text,
    sample.turns.length > 0 && h("ol.turns", {}, sample.turns.map(turnLine)),
    (sample.error || parts.length > 1) && h("footer", {}, sample.error ?? parts.map(([name, value]) => `${name} ${number(value)}`).join(" · ")),
  );
}
