// Draws the page that the URL names, and asks again now and then, since a run may be training.

// A page has an `element`, and an `update` that says whether its answer is still growing.
const PAGES = { overview: overviewPage, samples: samplesPage, prompts: promptsPage, settings: settingsPage };
const REFRESH_SECONDS = { reading: 1.5, live: 5, ended: 30 };
const nav = region("nav");
const banner = region("div.banner");
const main = h("main");
let page;
let timer;

function navigation(name) {
  const has = { overview: true, samples: hasSamples(), prompts: hasSamples() && runs.some((run) => run.is_sampled), settings: true };
  const tab = (key) => h("a.tab", { href: pageLink(key === "overview" ? null : key), "aria-current": key === name && "page" }, key[0].toUpperCase() + key.slice(1));
  return [
    REPORT ? h("b", {}, "grpo-flow") : h("a.home", { href: "#" }, h("b", {}, "grpo-flow"), runs.length > 0 && " Runs"),
    runs.length > 0 && Object.keys(PAGES).filter((key) => has[key]).map(tab),
    h("span.chosen", {}, comparing() ? runs.map(runName) : name !== "overview" && runs.map((run) => [h("span.run", {}, run.name), statePill(run.status.state)])),
  ];
}

// Returns whether anything on show is still being worked out.
async function drawPage(isRefresh) {
  const keys = REPORT ? REPORT.runs.map((run) => run.name) : distinct(route().getAll("run"));
  const name = !keys.length ? "runs" : Object.hasOwn(PAGES, route().get("page")) ? route().get("page") : "overview";
  const key = JSON.stringify([name, keys]);
  if (page?.key !== key) page = null;
  runs = await Promise.all(keys.map(async (run) => ({ ...(await ask("summary", { run })), key: run })));
  document.title = [runs.map((run) => run.name).join(" vs "), "grpo-flow"].filter(Boolean).join(" · ");
  nav.show([name, runs.map((run) => [run.key, run.status.state])], () => navigation(name));
  if (!page) {
    page = { key, ...(PAGES[name] ?? runsPage)() };
    replace(main, page.element);
    scrollTo(0, 0);
  }
  const unread = runs.filter(isBeingRead).map(({ name: run, read }) => `${run}: ${count(read[0])} of ${count(read[1])} steps have been read.`);
  const isPartial = await page.update(isRefresh);
  banner.show(unread, () => unread.length > 0 && h("p.finding.reading", {}, `${unread.join(" ")} Until all are, the curves and counts cover only those.`));
  return isPartial || unread.length > 0;
}

async function render(isRefresh) {
  if (route().has("token") && !REPORT) {
    localStorage.setItem("token", route().get("token"));
    history.replaceState(null, "", here({ token: null }));
  }
  clearTimeout(timer);
  startAsking(isRefresh);
  main.ariaBusy = String(!isRefresh);
  let pace = "ended";
  try {
    if (await drawPage(isRefresh)) pace = "reading";
    else if (!runs.length || runs.some((run) => run.status.state === "running")) pace = "live";
  } catch (error) {
    if (error.name === "AbortError") return;
    banner.show(error.message, () => h("p.finding.failed", { role: "alert" }, withCode(error.message)));
    // What is on show would pass for the answer.
    if (!page) replace(main);
    else if (!isRefresh) page.clear?.();
    if (error.isMistake) pace = null; // asking again would not mend it
  }
  main.ariaBusy = "false";
  const refresh = () => (document.hidden ? (timer = setTimeout(refresh, 1000)) : render(true));
  if (!REPORT && pace) timer = setTimeout(refresh, 1000 * REFRESH_SECONDS[pace]);
}

Chart.defaults.font.family = "system-ui, sans-serif";
document.body.append(nav, banner, main, tip);
addEventListener("hashchange", () => render(false));
render(false);
