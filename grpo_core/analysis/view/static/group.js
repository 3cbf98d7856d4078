// One group: its prompt, and its samples side by side, down to their segments, turns and tokens.

const STATUSES = { zero_std: "tied", truncated: "masked", error: "no reward" };
const HEAD_TOKENS = 2000; // of a longer response, these and the tail are drawn until the rest is asked for
const TAIL_TOKENS = 800;
const SHORT_PROMPT = 300; // characters
const shade = (logprob) => `rgb(240 120 30 / ${(0.6 * (1 - Math.exp(logprob / 2))).toFixed(2)})`;

// A square for each sample.
function outcomes({ rewards, solved, matches }) {
  const kind = (reward, i) => (reward == null ? "unscored" : solved[i] ? "solved" : reward > 0 ? "partial" : "unsolved");
  const square = (reward, i) => h(`i.${kind(reward, i)}${matches?.[i] === false ? ".faded" : ""}`, { title: `Reward ${number(reward)}` });
  return h("span.outcomes", {}, rewards.map(square));
}

// The groups are those of one prompt.
function promptHeader(run, groups) {
  const [group] = groups;
  const truths = group.truths.map((truth, i) => h("span", {}, `Ground truth for ${group.verifiers[i] || "the reward"} `, h("code.truth", {}, truth)));
  const id = h("span", {}, "prompt_id ", h("code", {}, group.prompt_id));
  return [group.prompt !== "" && h("pre.prompt", {}, group.prompt), h("div.note.facts", {}, truths, id, tokenKey(run, groups))];
}

function tokenKey(run, groups) {
  const segments = groups.flatMap((group) => group.samples.flatMap((sample) => sample.segments));
  return h("div.legend", {},
    run.is_sampled && h("span", {}, "Logprob ", [0, -0.5, -1, -2, -5].map((logprob) => h("code", { style: { background: shade(logprob) } }, ` ${logprob} `))),
    segments.some((segment) => segment.masked.length) && h("span", {}, h("code.masked", {}, run.is_sampled ? " not written by the policy " : " not trained on ")),
    segments.some((segment) => segment.versions.length > 1) && h("span", {}, h("span.version", {}, "v7"), " new weights from here on"),
    !run.has_text && h("span", {}, "This run has no tokenizer, so its tokens are shown as ids."),
  );
}

// `found` is the group's row of a search, if any. With `widens`, a sample can be opened at full width.
function sampleCards(run, group, { found, widens } = {}) {
  const hasTurns = group.samples.some((sample) => sample.segments.some((segment) => segment.turns.length > 1));
  return h(hasTurns ? "div.samples.episodes" : "div.samples", {}, group.samples.map((sample, i) => {
    const card = sampleCard(run, sample, i, group.samples.length, found?.excerpts?.[i], widens);
    card.classList.toggle("faded", found?.matches?.[i] === false);
    return card;
  }));
}

function sampleCard(run, sample, index, groupSize, excerpt, widens) {
  const { segments } = sample;
  const turns = segments.flatMap((segment) => segment.turns);
  const failed = turns.flatMap((turn) => turn.calls).filter((call) => call.error).length;
  const facts = [
    run.is_sampled && splitInHand(run) === "training" && `advantage ${sample.advantage > 0 ? "+" : ""}${number(sample.advantage)}`,
    counted(sum(segments.map((segment) => segment.pieces.length)), "token"),
    turns.length > 1 && counted(turns.length, "turn"),
    segments.length > 1 && counted(segments.length, "segment"),
  ];
  const tags = [sample.finish_reason === "length" && "cut off", STATUSES[sample.status], failed > 0 && counted(failed, "failed call")];
  const given = groupSize === 2 ? ["Chosen", "Rejected"][index] : "Answer";
  const parts = Object.entries(sample.parts).filter(([name]) => name !== "verifiable");
  const notes = [
    sample.error,
    sample.failure !== sample.error && sample.failure,
    parts.length > 1 && parts.map(([name, value]) => `${name.replace(/^(function|verifier)\//, "")} ${number(value)}`).join(" · "),
    ...Object.entries(sample.notes).map(([name, note]) => `${name}: ${typeof note === "string" ? note : JSON.stringify(note)}`),
  ].filter(Boolean);
  const isWide = widens && numberAt("sample") === index;
  const onpointermove = (event) => (event.target.describe ? showTip(event, event.target.describe()) : hideTip());
  return h(`article.${sample.advantage > 0 ? "up" : sample.advantage < 0 ? "down" : "level"}${isWide ? ".wide" : ""}`, {},
    h("header", {},
      h("b", {}, run.is_sampled ? `Reward ${number(sample.reward)}` : given),
      h("span", {}, facts.filter(Boolean).join(" · ")),
      tags.filter(Boolean).map((tag) => h("span.tag", {}, tag)),
      widens && h("a.widen", { href: here({ sample: isWide ? null : index }) }, isWide ? "Shrink" : "Expand"),
    ),
    h("div.tokens", { onpointermove, onpointerleave: hideTip }, segments.map((segment, i) => [segmentHeader(segment, i, segments.length), segmentText(run, segment, excerpt)])),
    notes.length > 0 && h("footer", {}, notes.map((note) => h("p", {}, note))),
  );
}

function segmentHeader({ prompt }, index, total) {
  const name = total > 1 ? `Segment ${index + 1} of ${total}` : "This sample";
  if (prompt == null) return total > 1 && h("div.segment", {}, name);
  return h("details.segment", { open: prompt.length <= SHORT_PROMPT }, h("summary", {}, `${name} has a prompt of its own`), h("pre.prompt", {}, prompt));
}

// The indices of the tokens that a search found. A pattern runs only on the server, which cannot be hung by it.
function foundTokens(pieces, [before, match]) {
  const text = pieces.join("");
  let ranges = [];
  if (route().get("is_pattern")) {
    const start = text.includes(before + match) ? text.indexOf(before + match) + before.length : text.indexOf(match);
    if (start >= 0) ranges = [[start, start + match.length]];
  } else {
    const literal = new RegExp(route().get("q").replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), route().get("match_case") ? "g" : "gi");
    ranges = [...text.matchAll(literal)].map((one) => [one.index, one.index + one[0].length]);
  }
  const found = new Set();
  let [offset, next] = [0, 0];
  pieces.forEach((piece, at) => {
    while (ranges[next]?.[1] <= offset) next++;
    offset += piece.length;
    if (ranges[next]?.[0] < offset) found.add(at);
  });
  return found;
}

// What goes between the tokens, by the index of the token that it comes before.
function labelsOf({ turns, versions }) {
  const labels = new Map();
  const add = (at, label) => labels.set(at, [...(labels.get(at) ?? []), label]);
  turns.forEach((turn, i) => {
    add(turn.start, h("div.turn", {}, h("b", {}, `Turn ${(turn.call ?? i) + 1}`), ` ${counted(turn.sampled_end - turn.start, "token")} in ${number(turn.seconds)} s`));
    for (const { name, seconds, reward, error } of turn.calls) {
      const facts = [seconds > 0 && `${number(seconds)} s`, reward && `reward ${number(reward)}`, error && `failed: ${error}`];
      add(turn.sampled_end, h(error ? "div.call.failed" : "div.call", {}, h("b", {}, name), ` ${facts.filter(Boolean).join(" · ")}`));
    }
  });
  for (const [at, version] of versions.slice(1)) add(at, h("span.version", {}, `v${version}`));
  return labels;
}

function segmentText(run, segment, excerpt) {
  const { pieces, logprobs, versions, turns } = segment;
  const labels = labelsOf(segment);
  const found = excerpt ? foundTokens(pieces, excerpt) : new Set();
  const masked = new Uint8Array(pieces.length);
  for (const [start, end] of segment.masked) masked.fill(1, start, end);

  const describe = (at) => {
    const logprob = logprobs?.[at];
    const odds = logprob == null ? "logprob unknown" : `logprob ${logprob} (${percent(Math.exp(logprob))})`;
    const sampled = masked[at] ? "Not written by the policy" : `${odds}, policy v${versions.findLast(([start]) => start <= at)?.[1]}`;
    return [h("b", {}, JSON.stringify(pieces[at])), h("div", {}, run.is_sampled ? sampled : masked[at] ? "Not trained on" : "Trained on")];
  };
  const stretch = (start, end) =>
    pieces.slice(start, end).map((piece, i) => {
      const at = start + i;
      const style = logprobs?.[at] && !masked[at] && !found.has(at) ? { background: shade(logprobs[at]) } : {};
      const token = h(`${found.has(at) ? "mark" : "span"}${masked[at] ? ".masked" : ""}`, { style }, piece);
      return [labels.get(at), Object.assign(token, { describe: () => describe(at) })];
    });

  const tail = pieces.length - TAIL_TOKENS;
  const isBetween = (at) => HEAD_TOKENS <= at && at < tail;
  if (tail < HEAD_TOKENS + TAIL_TOKENS || [...found].some(isBetween)) return [stretch(0, pieces.length), labels.get(pieces.length)];
  const foldedTurns = turns.filter((turn) => isBetween(turn.start)).length;
  const onclick = ({ target }) => target.replaceWith(h("span", {}, stretch(HEAD_TOKENS, tail)));
  const fold = h("button.fold", { onclick }, `Show ${counted(tail - HEAD_TOKENS, "more token")}`, foldedTurns > 0 && ` and ${counted(foldedTurns, "turn")}`);
  return [stretch(0, HEAD_TOKENS), fold, stretch(tail, pieces.length), labels.get(pieces.length)];
}

function scrollToMatches(parent) {
  for (const text of parent.querySelectorAll(".tokens")) text.scrollTop = (text.querySelector("mark")?.offsetTop ?? 0) - text.clientHeight / 2;
}
