// One job: its figures, curves, workers, checkpoints and timeline.

import { Chart } from "./chart.js";
import { byId, html, show, table } from "./dom.js";
import * as format from "./format.js";
import { Timeline } from "./timeline.js";
import { rankTable } from "./workers.js";

const MOST_EVALUATIONS = 512;
const CHARTS = [
  { id: "loss", title: "Loss" },
  { id: "lr", title: "Learning rate", fromZero: true },
  { id: "grad_norm", title: "Gradient norm", fromZero: true },
  { id: "tokens_per_second", title: "Tokens a second", fromZero: true },
];

export const jobTitle = (job) => job.name || `Job ${job.id}`;

function figures(job) {
  const all = [
    ["Step", job.steps > 0 ? `${format.count(job.step)} of ${format.count(job.steps)}` : job.step > 0 ? format.count(job.step) : "–"],
    ["Loss", format.number(job.loss)],
    job.eval_loss != null && ["Evaluation loss", format.number(job.eval_loss)],
    ["Tokens a second", format.count(job.tokens_per_second)],
    ["Step time", format.duration(job.seconds_per_step)],
    job.steps > 0 && ["Time left", format.duration(job.seconds_left)],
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

function thinning({ stride, steps_in_a_point: steps }) {
  const each = `A point every ${format.count(stride)} steps: the mean and the range of the last ${steps}. `;
  return `${stride > 1 ? each : ""}Drag across a chart to zoom.`;
}

export class JobView {
  id;
  #get;
  #charts;
  #timeline;
  #zoom = null;
  #drawn; // What the curves were last fetched for.

  constructor(get, refreshSoon) {
    this.#get = get;
    const onCursor = (step) => this.#charts.forEach((chart) => chart.point(step));
    const onZoom = (range) => {
      this.#zoom = range;
      refreshSoon();
    };
    this.#charts = CHARTS.map((chart) => new Chart({ ...chart, onCursor, onZoom }));
    byId("charts").append(...this.#charts.map((chart) => chart.element));
    byId("unzoom").onclick = () => onZoom(null);
  }

  async refresh(id) {
    const job = await this.#get("job", { id });
    if (id !== this.id || job.events < this.#timeline.seen) {
      this.id = id;
      this.#timeline = new Timeline();
      this.#zoom = null;
    }
    while (this.#timeline.seen < job.events) {
      const events = await this.#get("events", { id, after: this.#timeline.seen });
      if (events.length === 0) break;
      events.forEach((event) => this.#timeline.add(event));
    }
    const zoom = this.#zoom;
    const wanted = JSON.stringify([id, job.events, Math.min(job.step, zoom?.to ?? Infinity), zoom]);
    const curves = wanted === this.#drawn ? null : await this.#get("curves", { id, ...zoom });

    this.#show(job);
    if (curves) this.#draw(curves, zoom);
    this.#drawn = wanted;
  }

  #show(job) {
    document.title = `${jobTitle(job)} · zerod`;
    byId("job").hidden = false;
    byId("progress").className = job.state;
    byId("progress").value = job.steps > 0 ? job.step / job.steps : 0;
    byId("state").className = `pill ${job.state}`;
    show(byId("state"), job.state);
    show(byId("name"), jobTitle(job));
    show(byId("about"), job.model);
    const reason = job.reason || job.straggler_reason;
    byId("reason").hidden = !reason;
    byId("reason").className = `notice ${job.reason ? job.state : "warn"}`;
    show(byId("reason"), reason);
    show(byId("figures"), ...figures(job));
    show(byId("members"), rankTable(job));
    show(byId("checkpoints"), checkpointTable(job.checkpoints));
    show(byId("timeline"), ...this.#timeline.items());
  }

  #draw(curves, zoom) {
    const from = zoom?.from ?? Math.max(0, (curves.loss[0]?.[0] ?? 0) - curves.stride);
    const to = zoom?.to ?? curves.loss.at(-1)?.[0] ?? 1;
    const within = ({ step }) => step >= from && step <= to;
    const marks = this.#timeline.marks().filter(within);
    const all = this.#timeline.evaluations.filter(within);
    const every = Math.ceil(all.length / MOST_EVALUATIONS);
    const evaluations = all.filter((_, i) => i % every === 0 || i === all.length - 1);

    CHARTS.forEach(({ id }, i) => {
      const points = curves[id].map(([step, value, low, high]) => ({ step, value, low, high }));
      const series = [{ tone: "active", points }];
      if (id === "loss" && evaluations.length > 0) {
        series[0].label = "training";
        series.push({ label: "evaluation", tone: "good", dots: true, points: evaluations });
      }
      this.#charts[i].set({ from, to, series, marks });
    });
    show(byId("thinning"), thinning(curves));
    byId("unzoom").hidden = !zoom;
  }
}
