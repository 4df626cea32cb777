// Signs in, polls the coordinator, and shows what the address asks for: #job=ID,
// #compare=ID,ID or #workers.

import { Comparison, MOST_COMPARED } from "./compare.js";
import { byId, html, show } from "./dom.js";
import * as format from "./format.js";
import { JobView, jobTitle } from "./job.js";
import { poolTable } from "./workers.js";

const POLL_MS = 1000;
const PATIENCE_MS = 15000;

class Refusal extends Error {}

// The token lives in this tab alone, and goes to this origin alone.
async function get(path, query = {}) {
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    headers: { Authorization: `Bearer ${sessionStorage.token}` },
    signal: AbortSignal.timeout(PATIENCE_MS),
  }).catch(() => {
    throw new Error("The coordinator does not answer. This is what it last said.");
  });
  if (response.ok) return response.json();
  if (response.status === 401) throw new Refusal("The coordinator does not know that token.");
  if (response.status === 403) throw new Refusal("That is a worker's token, which cannot view.");
  throw new Error(await response.text());
}

function askForToken(why) {
  sessionStorage.removeItem("token");
  byId("app").hidden = true;
  byId("sign-in").hidden = false;
  show(byId("refusal"), why);
  byId("token").focus();
}

function jobEntry(job, current, compared) {
  const unfinished = job.steps > 0 && job.state !== "succeeded";
  const percent = unfinished ? ` · ${Math.floor((100 * job.step) / job.steps)}%` : "";
  const attributes = {
    class: `entry ${job.state}`,
    href: `#${new URLSearchParams({ job: job.id })}`,
    "aria-current": job.id === current,
  };
  const about = html("small", {}, [`#${job.id}`, job.owner, `${job.state}${percent}`].filter(Boolean).join(" · "));
  const chosen = compared.includes(job.id);
  const others = chosen ? compared.filter((id) => id !== job.id) : [...compared, job.id].slice(-MOST_COMPARED);
  const toggle = {
    class: `toggle ${chosen ? `run-${compared.indexOf(job.id)}` : ""}`,
    href: others.length > 0 ? `#compare=${others}` : attributes.href,
    title: chosen ? "Leave it out of the comparison" : "Compare its curves",
  };
  const entry = html("a", attributes, html("b", {}, jobTitle(job)), about);
  return html("div", {}, entry, job.step > 0 ? html("a", toggle, chosen ? "−" : "+") : "");
}

const jobView = new JobView(get, () => wake());
const comparison = new Comparison(get, () => wake());

async function refresh(route) {
  const cluster = await get("cluster", { search: byId("search").value.trim() });
  const pool = route.has("workers");
  const compared = route.get("compare")?.split(",").slice(0, MOST_COMPARED);
  const likeliest = cluster.jobs.find((job) => job.state === "running") ?? cluster.jobs[0];
  const id = pool || compared ? undefined : (route.get("job") ?? jobView.id ?? likeliest?.id);

  byId("sign-in").hidden = true;
  byId("app").hidden = false;
  const entries = cluster.jobs.map((job) => jobEntry(job, id, compared ?? (id && id !== job.id ? [id] : [])));
  const nothing = html("p", { class: "empty" }, byId("search").value ? "No job matches." : "");
  show(byId("jobs"), ...(entries.length > 0 ? entries : [nothing]));
  show(byId("pool-size"), `${format.count(cluster.workers)} connected · ${format.count(cluster.busy)} busy`);
  byId("pool-link").setAttribute("aria-current", pool);
  byId("pool").hidden = !pool;
  byId("no-jobs").hidden = pool || compared || id !== undefined || byId("search").value !== "";
  if (!compared) byId("comparison").hidden = true;
  if (id === undefined || id !== jobView.id) byId("job").hidden = true;
  if (pool) {
    document.title = "Workers · zerod";
    show(byId("pool-table"), poolTable(await get("workers")));
  }
  if (compared) await comparison.refresh(compared);
  if (id !== undefined) await jobView.refresh(id);
}

async function poll() {
  const route = new URLSearchParams(location.hash.slice(1));
  // A link may bring the token. What follows # reaches no server, and leaves the address bar here.
  if (route.has("token")) {
    sessionStorage.token = route.get("token");
    route.delete("token");
    history.replaceState(null, "", route.size > 0 ? `#${route}` : location.pathname);
  }
  if (!sessionStorage.token) return byId("sign-in").hidden && askForToken("");
  try {
    await refresh(route);
    byId("problem").hidden = true;
  } catch (error) {
    if (error instanceof Refusal) return askForToken(error.message);
    show(byId("problem"), error.message.trim());
    byId("sign-in").hidden = true;
    byId("app").hidden = byId("problem").hidden = false;
  }
}

let wake = () => {};
addEventListener("hashchange", () => wake());
addEventListener("visibilitychange", () => wake());
byId("search").oninput = () => wake();
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const token = byId("token").value.trim();
  byId("token").value = "";
  if (!/^[!-~]+$/.test(token)) return askForToken("A token is one word of ASCII.");
  sessionStorage.token = token;
  wake();
};

// One poll at a time, and none from a tab that nobody sees.
for (;;) {
  const woken = new Promise((resolve) => (wake = resolve));
  await poll();
  const timer = document.hidden ? null : setTimeout(() => wake(), POLL_MS);
  await woken;
  clearTimeout(timer);
}
