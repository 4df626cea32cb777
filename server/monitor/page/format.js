// Numbers for people. A value that is missing or not finite arrives as null.

const orDash = (format) => (value) => (value == null ? "–" : format(value));

export const count = orDash((value) => Math.round(value).toLocaleString("en"));

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const number = orDash((value) => {
  const size = Math.abs(value);
  if (size !== 0 && (size < 0.001 || size >= 1e9)) return Number(value.toPrecision(3)).toExponential();
  return size >= 1000 ? count(value) : value.toPrecision(4);
});

// For an axis, whose ticks are round: 250k, 1.5e-4.
export function tick(value) {
  const size = Math.abs(value);
  const trimmed = (part) => Number(part.toPrecision(8));
  if (size >= 1e9 || (size !== 0 && size < 0.001)) return trimmed(value).toExponential();
  if (size >= 1e6 && value % 1e4 === 0) return `${value / 1e6}M`;
  if (size < 1000) return String(trimmed(value));
  return value % 100 === 0 ? `${value / 1e3}k` : count(value);
}

export const bytes = orDash((value) =>
  value >= 2 ** 30 ? `${(value / 2 ** 30).toFixed(1)} GiB` : `${count(value / 2 ** 20)} MiB`,
);

export const duration = orDash((seconds) => {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.round(seconds / 60);
  if (minutes < 60) return `${minutes} min`;
  const hours = Math.floor(minutes / 60);
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
});

export const time = orDash((unixSeconds) => {
  const date = new Date(unixSeconds * 1000);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: today ? undefined : "medium", timeStyle: "medium" });
});
