// A job's data, config and log. Each is fetched only while it is open.

import { byId, html, show } from "./dom.js";

const LOG_MS = 3000; // A worker starts a process for each read.

function indented(config) {
  try {
    return JSON.stringify(JSON.parse(config), null, 2);
  } catch {
    return config; // As it was submitted, which need not be strict JSON.
  }
}

export class Details {
  #get;
  #setupOf; // What each was last fetched for.
  #logOf;

  constructor(get, refreshSoon) {
    this.#get = get;
    byId("setup").ontoggle = byId("logs").ontoggle = byId("rank").oninput = refreshSoon;
  }

  async refresh(job) {
    const setupOf = JSON.stringify([job.id, job.events]);
    if (byId("setup").open && setupOf !== this.#setupOf) {
      const { facts, config } = await this.#get("setup", { id: job.id });
      const row = ([name, text]) => [html("dt", {}, name), html("dd", {}, html("code", {}, text))];
      show(byId("facts"), ...facts.flatMap(row));
      show(byId("config"), indented(config) || "No config.");
      this.#setupOf = setupOf;
    }

    byId("logs").hidden = !job.has_run;
    const rank = byId("rank").value || "0";
    const logOf = JSON.stringify([job.id, rank, job.state, job.state === "running" && Math.floor(Date.now() / LOG_MS)]);
    if (!job.has_run || !byId("logs").open || logOf === this.#logOf) return;
    const text = await this.#get("log", { id: job.id, rank }).catch((error) => error.message);
    const log = byId("log");
    const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
    show(log, text || "It is empty.");
    if (follows) log.scrollTop = log.scrollHeight;
    this.#logOf = logOf;
  }
}
