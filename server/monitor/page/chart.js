// A line chart over steps, with a cursor, and zooming by a drag.

import { html, show, svg } from "./dom.js";
import * as format from "./format.js";

const MARGIN = { left: 46, right: 16, top: 6, bottom: 20 };
const MOST_DOTS = 40;

// About `wanted` round numbers from `low` to `high`.
function ticks(low, high, wanted, finest = 0) {
  const rough = Math.max((high - low) / wanted, finest);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough * 0.8);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

// The same for a log axis, from 10^low to 10^high.
function logTicks(low, high, wanted) {
  if (high - low < 1) return ticks(10 ** low, 10 ** high, wanted);
  const factors = 3 * (high - low) <= wanted + 2 ? [1, 2, 5] : [1];
  return ticks(Math.floor(low), high, wanted, 1)
    .flatMap((power) => factors.map((factor) => factor * 10 ** power))
    .filter((value) => value >= 10 ** low && value <= 10 ** high);
}

// Of the values after `scale`.
function verticalRange(series, scale, fromZero) {
  const values = series.flatMap(({ points }) => points.flatMap((p) => [p.value, p.low, p.high]));
  const known = values.filter(Number.isFinite).map(scale).filter(Number.isFinite);
  if (known.length === 0) return [0, 1];
  const low = fromZero ? 0 : Math.min(...known);
  const high = Math.max(...known);
  const room = (high - low) * 0.06 || Math.abs(high) * 0.1 || 1;
  return [fromZero ? 0 : low - room, high + room];
}

// The stretches between points that have no value that the axis can show.
function stretches(points, log) {
  const all = [[]];
  for (const point of points) {
    if (point.value == null || (log && point.value <= 0)) all.push([]);
    else all.at(-1).push(point);
  }
  return all.filter((stretch) => stretch.length > 0);
}

export class Chart {
  #data = { from: 0, to: 1, series: [], marks: [] };
  #plot = svg("g", {});
  #overlay = svg("g", {});
  #readout = html("span", {});
  #canvas;
  #fromZero;
  #dragStart = null;
  #cursor = null;

  constructor({ id, title, fromZero, onCursor, onZoom }) {
    this.#fromZero = fromZero;
    this.#canvas = svg("svg", { role: "img", "aria-label": title }, this.#plot, this.#overlay);
    const caption = html("figcaption", {}, html("h2", {}, title), this.#readout);
    this.element = html("figure", { id, class: "card chart" }, caption, this.#canvas);

    new ResizeObserver(() => this.#draw()).observe(this.element);
    this.#canvas.onpointermove = (event) => onCursor(this.#stepAt(event));
    this.#canvas.onpointerleave = () => onCursor(null);
    this.#canvas.onpointercancel = () => (this.#dragStart = null);
    this.#canvas.onpointerdown = (event) => {
      if (event.button !== 0) return;
      this.#dragStart = this.#stepAt(event);
      this.#canvas.setPointerCapture(event.pointerId);
    };
    this.#canvas.onpointerup = (event) => {
      if (this.#dragStart == null) return;
      const [from, to] = [this.#dragStart, this.#stepAt(event)].sort((a, b) => a - b);
      this.#dragStart = null;
      if (this.#x(to) - this.#x(from) > 8) onZoom({ from, to });
    };
  }

  // series: [{label, tone, dots, points: [{step, value, low, high}]}]; marks: [{step, tone}].
  // With `log`, the vertical axis is logarithmic.
  set(data) {
    this.#data = { ...data, to: Math.max(data.to, data.from + 1) };
    this.#draw();
  }

  // Shows the values at `step`, or the latest if that is null.
  point(step) {
    this.#cursor = step;
    const distance = (point) => Math.abs(point.step - (step ?? this.#data.to));
    // Several that have no label are told apart by their colours alone, and would not fit.
    const shown = this.#data.series.filter(({ points, label }, _, all) => points.length > 0 && (label || all.length === 1));
    const parts = shown.map((series) => {
      const nearest = series.points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      const where = step == null ? "" : ` at ${format.count(nearest.step)}`;
      const text = `${series.label ?? ""} ${format.number(nearest.value)}${where}\u2003`;
      return html("span", { class: series.label ? `key ${series.tone}` : "muted" }, text);
    });
    show(this.#readout, ...parts);

    if (step == null) return show(this.#overlay);
    if (this.#dragStart == null) return show(this.#overlay, this.#upright(step, "cursor"));
    const [a, b] = [this.#x(step), this.#x(this.#dragStart)];
    const box = { x: Math.min(a, b), width: Math.abs(a - b), y: 0, height: this.#bottom };
    show(this.#overlay, svg("rect", { class: "selection", ...box }));
  }

  get #width() {
    return this.#canvas.clientWidth - MARGIN.left - MARGIN.right;
  }

  get #bottom() {
    return this.#canvas.clientHeight - MARGIN.bottom;
  }

  #x(step) {
    const { from, to } = this.#data;
    return MARGIN.left + ((step - from) / (to - from)) * this.#width;
  }

  #stepAt(event) {
    const { from, to } = this.#data;
    const x = event.clientX - this.#canvas.getBoundingClientRect().left - MARGIN.left;
    return Math.round(from + Math.min(1, Math.max(0, x / this.#width)) * (to - from));
  }

  #upright(step, classes) {
    const x = this.#x(step);
    return svg("line", { class: classes, x1: x, x2: x, y1: MARGIN.top, y2: this.#bottom });
  }

  #draw() {
    const [width, bottom] = [this.#width, this.#bottom];
    if (width <= 0) return;
    const { from, to, series, marks, log } = this.#data;
    const scale = log ? Math.log10 : (value) => value;
    const [low, high] = verticalRange(series, scale, this.#fromZero && !log);
    const x = (step) => MARGIN.left + ((step - from) / (to - from)) * width;
    const y = (value) => bottom - (Math.max(scale(value) - low || 0, 0) / (high - low)) * (bottom - MARGIN.top);
    const along = (points, key) => points.map((p) => `${x(p.step).toFixed(1)},${y(p[key]).toFixed(1)}`);

    const shapes = [];
    for (const value of (log ? logTicks : ticks)(low, high, bottom / 32)) {
      const level = Math.round(y(value)) + 0.5;
      shapes.push(
        svg("line", { class: "grid", x1: x(from), x2: x(to), y1: level, y2: level }),
        svg("text", { x: x(from) - 7, y: level + 4, "text-anchor": "end" }, format.tick(value)),
      );
    }
    for (const step of ticks(from, to, width / 90, 1)) {
      shapes.push(svg("text", { x: x(step), y: bottom + 16, "text-anchor": "middle" }, format.tick(step)));
    }
    for (const { step, tone } of marks) shapes.push(this.#upright(step, `mark ${tone}`));
    for (const { points, tone, dots } of series) {
      for (const stretch of stretches(points, log)) {
        if (stretch[0].low != null) {
          const outline = [...along(stretch, "high"), ...along(stretch, "low").reverse()];
          shapes.push(svg("polygon", { class: `band ${tone}`, points: outline.join(" ") }));
        }
        shapes.push(svg("polyline", { class: `curve ${tone}`, points: along(stretch, "value").join(" ") }));
        if (stretch.length > 1 && !(dots && points.length <= MOST_DOTS)) continue;
        for (const { step, value } of stretch) {
          shapes.push(svg("circle", { class: `dot ${tone}`, cx: x(step), cy: y(value), r: 3.5 }));
        }
      }
    }
    this.#plot.replaceChildren(...shapes);
    this.point(this.#cursor);
  }
}
