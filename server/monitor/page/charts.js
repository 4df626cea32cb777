// The four charts of one job or of several, with one cursor, zoom, smoothing and kind of axis.

import { Chart } from "./chart.js";
import { html, show } from "./dom.js";
import * as format from "./format.js";

const CHARTS = [
  { id: "loss", title: "Loss" },
  { id: "lr", title: "Learning rate", fromZero: true, exact: true },
  { id: "grad_norm", title: "Gradient norm", fromZero: true },
  { id: "tokens_per_second", title: "Tokens a second", fromZero: true },
];

// An exponential moving average, corrected for its start. The band still shows the values.
function smoothed(points, weight) {
  let [sum, total] = [0, 0];
  return points.map((point) => {
    if (point.value == null) return point;
    sum = weight * sum + point.value;
    total = weight * total + 1;
    return { ...point, value: sum / total };
  });
}

function thinning({ stride, steps_in_a_point: steps }) {
  const each = `A point every ${format.count(stride)} steps: the mean and the range of the last ${steps}. `;
  return `${stride > 1 ? each : ""}Drag across a chart to zoom.`;
}

export class Charts {
  zoom = null; // {from, to}
  #parent;
  #charts;
  #runs = [];
  #caption = html("span", {});
  #unzoom = html("button", { class: "unzoom" }, "Show all steps");
  #smoothing = html("input", { class: "smoothing", type: "range", min: 0, max: 0.99, step: 0.01, value: 0 });
  #log = html("input", { class: "log-axis", type: "checkbox" });

  // Each chart's id begins with `prefix`.
  constructor(parent, prefix, refreshSoon) {
    const onCursor = (step) => this.#charts.forEach((chart) => chart.point(step));
    const onZoom = (range) => {
      this.zoom = range;
      refreshSoon();
    };
    this.#parent = parent;
    this.#charts = CHARTS.map((chart) => new Chart({ ...chart, id: prefix + chart.id, onCursor, onZoom }));
    this.#unzoom.onclick = () => onZoom(null);
    this.#smoothing.oninput = this.#log.oninput = () => this.#draw();
    const controls = [html("label", {}, "Smoothing", this.#smoothing), html("label", {}, this.#log, "Log axis")];
    parent.append(
      html("div", { class: "charts" }, ...this.#charts.map((chart) => chart.element)),
      html("p", { class: "caption muted" }, this.#caption, this.#unzoom, ...controls),
    );
  }

  // Each run is {curves, tone}, and perhaps has a label, marks and evaluations.
  set(runs) {
    this.#runs = runs.filter(({ curves }) => curves.loss.length > 0);
    this.#parent.hidden = this.#runs.length === 0 && !this.zoom;
    this.#draw();
  }

  #draw() {
    const runs = this.#runs;
    const starts = runs.map(({ curves }) => Math.max(0, curves.loss[0][0] - curves.stride));
    const from = this.zoom?.from ?? (runs.length > 0 ? Math.min(...starts) : 0);
    const to = this.zoom?.to ?? Math.max(1, ...runs.map(({ curves }) => curves.loss.at(-1)[0]));
    const within = ({ step }) => step >= from && step <= to;
    const marks = runs.flatMap((run) => run.marks ?? []).filter(within);

    CHARTS.forEach(({ id, exact }, i) => {
      const series = runs.flatMap(({ curves, tone, label, evaluations }) => {
        const raw = curves[id].map(([step, value, low, high]) => ({ step, value, low, high }));
        const points = exact ? raw : smoothed(raw, this.#smoothing.valueAsNumber);
        const dots = id === "loss" ? (evaluations?.(within) ?? []) : [];
        if (dots.length === 0) return [{ tone, label: id === "loss" ? label : undefined, points }];
        return [
          { tone, label: "training", points },
          { tone: "good", label: "evaluation", dots: true, points: dots },
        ];
      });
      this.#charts[i].set({ from, to, series, marks, log: this.#log.checked });
    });
    const coarsest = runs.map((run) => run.curves).sort((a, b) => b.stride - a.stride)[0];
    show(this.#caption, coarsest ? thinning(coarsest) : "");
    this.#unzoom.hidden = !this.zoom;
  }
}
