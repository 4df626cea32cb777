// One job: its figures, curves, workers, checkpoints and timeline.

import { Charts } from "./charts.js";
import { Details } from "./details.js";
import { byId, html, show, table } from "./dom.js";
import * as format from "./format.js";
import { Timeline } from "./timeline.js";
import { rankTable } from "./workers.js";

const MOST_EVALUATIONS = 512;

export const jobTitle = (job) => job.name || `Job ${job.id}`;

function figures(job) {
  const all = [
    ["Step", job.steps > 0 ? `${format.count(job.step)} of ${format.count(job.steps)}` : job.step > 0 ? format.count(job.step) : "–"],
    ["Loss", format.number(job.loss)],
    job.eval_loss != null && ["Evaluation loss", format.number(job.eval_loss)],
    ["Tokens a second", format.count(job.tokens_per_second)],
    ["Step time", format.duration(job.seconds_per_step)],
    job.steps > 0 && ["Time left", format.duration(job.seconds_left)],
    job.priority !== 0 && ["Priority", String(job.priority)],
    job.loss_scale > 1 && ["Loss scale", format.number(job.loss_scale)],
    ["Skipped", format.count(job.skipped_steps)],
    ["Recoveries", format.count(job.recoveries)],
  ];
  return all.filter(Boolean).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)));
}

function checkpointTable(checkpoints) {
  const rows = checkpoints
    .toReversed()
    .map(({ step, time, path }) => [format.count(step), format.time(time), html("code", {}, path)]);
  return table(["Step", "Saved", "Folder"], rows, "None yet.");
}

export class JobView {
  id;
  #get;
  #charts;
  #timeline;
  #details;
  #drawn; // What the curves were last fetched for.

  constructor(get, refreshSoon) {
    this.#get = get;
    this.#charts = new Charts(byId("charts"), "", refreshSoon);
    this.#details = new Details(get, refreshSoon);
  }

  async refresh(id) {
    const job = await this.#get("job", { id });
    if (id !== this.id || job.events < this.#timeline.seen) {
      this.id = id;
      this.#timeline = new Timeline();
      this.#charts.zoom = null;
    }
    while (this.#timeline.seen < job.events) {
      const events = await this.#get("events", { id, after: this.#timeline.seen });
      if (events.length === 0) break;
      events.forEach((event) => this.#timeline.add(event));
    }
    const zoom = this.#charts.zoom;
    const wanted = JSON.stringify([id, job.events, Math.min(job.step, zoom?.to ?? Infinity), zoom]);
    const curves = wanted === this.#drawn ? null : await this.#get("curves", { id, ...zoom });

    this.#show(job);
    if (curves) this.#draw(curves);
    this.#drawn = wanted;
    await this.#details.refresh(job);
  }

  #show(job) {
    document.title = `${jobTitle(job)} · zerod`;
    byId("job").hidden = false;
    byId("progress").className = job.state;
    byId("progress").value = job.steps > 0 ? job.step / job.steps : 0;
    byId("state").className = `pill ${job.state}`;
    show(byId("state"), job.state);
    show(byId("name"), jobTitle(job));
    show(byId("about"), [`#${job.id}`, job.owner, job.model].filter(Boolean).join(" · "));
    const reason = job.reason || job.straggler_reason;
    byId("reason").hidden = !reason;
    byId("reason").className = `notice ${job.reason ? job.state : "warn"}`;
    show(byId("reason"), reason);
    byId("figures").parentNode.hidden = job.step === 0 && !job.has_run;
    show(byId("figures"), ...figures(job));
    show(byId("members"), rankTable(job));
    show(byId("checkpoints"), checkpointTable(job.checkpoints));
    show(byId("timeline"), ...this.#timeline.items());
  }

  #draw(curves) {
    const evaluations = (within) => {
      const all = this.#timeline.evaluations.filter(within);
      const every = Math.ceil(all.length / MOST_EVALUATIONS);
      return all.filter((_, i) => i % every === 0 || i === all.length - 1);
    };
    this.#charts.set([{ curves, tone: "active", marks: this.#timeline.marks(), evaluations }]);
  }
}
