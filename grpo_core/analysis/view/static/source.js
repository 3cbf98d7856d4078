// The pages put their questions to `ask`. The server answers them, or in a report the data inside the file.

const REPORT = JSON.parse(document.getElementById("report").textContent);
let answers = new Map(); // by question, for this drawing of the page
let earlier = new Map(); // those of the drawing before that still hold
let asking = new AbortController();

// Whether an answer covers only the steps that the server has read so far.
const isBeingRead = ({ read }) => read?.[0] < read?.[1];

// Gives up what is still being waited for. After a refresh, only a stored group is sure to be the same.
function startAsking(isRefresh) {
  asking.abort();
  asking = new AbortController();
  const holds = ([question, answer]) => question.startsWith("group?") || (!isRefresh && (question.startsWith("summary?") || !isBeingRead(answer)));
  earlier = new Map([...earlier, ...answers].slice(-40).filter(holds));
  answers = new Map();
}

async function ask(topic, fields = {}) {
  const question = `${topic}?${withChanges(new URLSearchParams(), fields)}`;
  const { signal } = asking;
  const answer = earlier.get(question) ?? (await (REPORT ? fromReport(topic, fields) : fromServer(question, signal)));
  signal.throwIfAborted();
  earlier.delete(question);
  answers.set(question, answer);
  return answer;
}

async function fromServer(question, signal) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  const response = await fetch(`api/${question}`, { headers, signal }).catch(() => {
    signal.throwIfAborted();
    throw new Error("The view's server does not answer. Start `grpo view` again, and open the link that it prints.");
  });
  const body = await response.json().catch(() => ({ detail: "The server failed. Its terminal says why." }));
  signal.throwIfAborted();
  if (!response.ok) throw Object.assign(new Error(body.detail), { isMistake: response.status === 400 });
  return body;
}

function fromReport(topic, { run, split, step, group_id, prompt_id, q = "", dataset, verdict, offset = 0 }) {
  const summary = REPORT.runs.find(({ name }) => name === run);
  const prompts = summary.prompts.filter((prompt) => prompt.split === split && (!dataset || prompt.dataset === dataset));
  const page = (rows) => ({ rows: rows.slice(offset, offset + PAGE_ROWS), total: rows.length });
  const groups = () =>
    prompts.flatMap((prompt) => prompt.visits.filter((visit) => visit.packed && visit.step === step).map((visit) => ({ ...prompt, ...visit })));
  const order = Object.keys(VERDICTS);
  const topics = {
    summary: () => summary,
    groups: () => page(groups().sort((a, b) => a.group_id - b.group_id)),
    group: () => unpack(groups().find((group) => group.group_id === group_id)?.packed),
    visits: () => prompts.find((prompt) => prompt.prompt_id === prompt_id)?.visits ?? [],
    prompts: () => ({
      verdicts: summary.verdicts[split],
      ...page(
        prompts
          .filter((prompt) => (!verdict || prompt.verdict === verdict) && `${prompt.prompt_id} ${prompt.question}`.toLowerCase().includes(q.toLowerCase()))
          .sort((a, b) => order.indexOf(a.verdict) - order.indexOf(b.verdict) || b.visit_count - a.visit_count),
      ),
    }),
  };
  return topics[topic]();
}

function unpack(packed) {
  if (!packed) throw new Error("That group is not in this file. `grpo view` shows every one.");
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// What a report leaves out of a run, if anything.
function selectionNote(run) {
  if (!REPORT) return false;
  const held = sum(run.prompts.map((prompt) => prompt.visits.filter((visit) => visit.packed).length));
  const text = `To stay under ${REPORT.megabytes} MB, this file holds ${count(held)} of the run's ${count(run.groups)} groups, drawn evenly from each verdict and data set. `;
  return held < run.groups && h("p.note", {}, text, "The curves and counts cover them all, and ", h("code", {}, "grpo view"), " shows and searches every one.");
}
