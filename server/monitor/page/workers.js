// The tables of workers: the pool's, and one job's.

import { html, table } from "./dom.js";
import * as format from "./format.js";

const USAGE = ["Memory", "Compute", "Waiting", "Share in compute"];

function usage({ memory, compute, wait }) {
  if (!(compute + wait > 0)) return [format.bytes(memory), "–", "–", ""];
  const percent = Math.round((100 * compute) / (compute + wait));
  const share = html("span", {});
  share.style.width = `${percent}%`;
  const bar = html("span", { class: "split", title: `${percent}%` }, share);
  return [format.bytes(memory), format.duration(compute), format.duration(wait), bar];
}

function named(name, flag) {
  return html("span", {}, name, flag ? html("span", { class: "pill warn" }, flag) : "");
}

export function poolTable(workers) {
  const rows = workers.map((worker) => [
    named(worker.worker, worker.draining ? "draining" : worker.set_aside && "set aside"),
    worker.host,
    worker.device,
    worker.job ? html("a", { href: `#${new URLSearchParams({ job: worker.job })}` }, worker.job) : "free",
    ...usage(worker),
  ]);
  return table(["Worker", "Host", "Device", "Job", ...USAGE], rows, "No worker is connected.");
}

export function rankTable(job) {
  const rows = job.ranks.map((rank) => [
    String(rank.rank),
    named(rank.worker, rank.worker === job.straggler && "straggler"),
    ...usage(rank),
  ]);
  return table(["Rank", "Worker", ...USAGE], rows, "The job has no workers now.");
}
