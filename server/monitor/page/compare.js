// Several jobs' curves over each other.

import { Charts } from "./charts.js";
import { byId, html, show, table } from "./dom.js";
import * as format from "./format.js";
import { jobTitle } from "./job.js";

export const MOST_COMPARED = 8; // The style has a colour for each.

export class Comparison {
  #get;
  #charts;
  #fetched = new Map(); // By id: {wanted, curves}.

  constructor(get, refreshSoon) {
    this.#get = get;
    this.#charts = new Charts(byId("overlay"), "all-", refreshSoon);
  }

  async refresh(ids) {
    const jobs = await Promise.all(ids.map((id) => this.#get("job", { id })));
    const zoom = this.#charts.zoom;
    const fetched = await Promise.all(
      jobs.map(async ({ id, events, step }) => {
        const wanted = JSON.stringify([events, step, zoom]);
        const before = this.#fetched.get(id);
        return [id, before?.wanted === wanted ? before : { wanted, curves: await this.#get("curves", { id, ...zoom }) }];
      }),
    );
    this.#fetched = new Map(fetched);

    document.title = "Comparison · zerod";
    byId("comparison").hidden = false;
    const rows = jobs.map((job, i) => [
      html("a", { class: `key run-${i}`, href: `#${new URLSearchParams({ job: job.id })}` }, `#${job.id} ${jobTitle(job)}`),
      job.owner,
      html("span", { class: `pill ${job.state}` }, job.state),
      format.count(job.step),
      format.number(job.loss),
      format.number(job.eval_loss),
      html("code", {}, job.model),
    ]);
    show(byId("compared"), table(["Job", "Owner", "State", "Step", "Loss", "Evaluation loss", "Model"], rows));
    this.#charts.set(fetched.map(([id, { curves }], i) => ({ curves, tone: `run-${i}`, label: `#${id}` })));
  }
}
