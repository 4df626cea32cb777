// What a job's events add up to: its timeline, and its evaluations.

import { html } from "./dom.js";
import * as format from "./format.js";

const MOST_SHOWN = 200;

// The title says all that these events' messages do.
const SAID_BY_TITLE = ["started", "resized", "lr_changed", "action"];

// An event's tone and title, or nothing if the page shows it elsewhere.
function describe({ kind, step, value, message }) {
  const at = `step ${format.count(step)}`;
  switch (kind) {
    case "saved":
    case "evaluated":
      return null;
    case "started":
      return ["active", `Started on ${format.counted(value, "worker")}${step > 0 ? ` after ${at}` : ""}`];
    case "went_back":
      return message ? ["bad", `Rolled back to ${at}`] : null;
    case "restarted":
      return ["bad", `Started again after ${at}`];
    case "resized":
      return ["warn", `Resized to ${message}`];
    case "lr_changed":
      return ["warn", `Learning rate ${value == null ? "by the schedule" : format.number(value)} from ${at}`];
    case "action":
      return ["", message];
    case "preempted":
      return ["warn", `Pre-empted after ${at}`];
    case "stalled":
      return ["warn", `Stalled after ${at}`];
    case "save_failed":
      return ["bad", `Could not save ${at}`];
    case "failed":
      return ["bad", `Failed after ${at}`];
    case "succeeded":
      return ["good", "Succeeded"];
    case "paused":
    case "cancelled":
      return ["warn", `${kind === "paused" ? "Paused" : "Cancelled"} after ${at}`];
    default:
      return [kind === "warning" ? "warn" : "", kind[0].toUpperCase() + kind.slice(1).replaceAll("_", " ")];
  }
}

export class Timeline {
  seen = 0; // The number of the latest event.
  evaluations = [];
  #entries = [];

  add(event) {
    this.seen = event.number;
    const { kind, step, value } = event;
    if (kind === "went_back" || kind === "evaluated") {
      const firstVoid = kind === "evaluated" ? step : step + 1;
      while (this.evaluations.at(-1)?.step >= firstVoid) this.evaluations.pop();
    }
    if (kind === "evaluated") this.evaluations.push({ step, value });
    const [tone, title] = describe(event) ?? [];
    if (title) this.#entries.push({ ...event, tone, title });
    if (this.#entries.length > MOST_SHOWN) this.#entries.shift();
  }

  // What may explain a kink in a curve.
  marks() {
    return this.#entries.filter(({ kind }) => ["went_back", "resized", "lr_changed", "preempted"].includes(kind));
  }

  items() {
    return this.#entries.toReversed().map(({ kind, tone, title, time, message, user }) => {
      const when = html("small", {}, `${user && `${user} · `}${format.time(time)}`);
      const detail = message && !SAID_BY_TITLE.includes(kind) ? html("p", {}, message) : "";
      return html("li", { class: tone }, html("span", {}, title), when, detail);
    });
  }
}
