// Numbers and times as text.

const NONE = "–";

export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const figure = (value) => (value == null ? NONE : value.toFixed(4));
export const signed = (value, digits = 4) =>
  `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(digits)}`;
export const amount = (value) =>
  value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const percent = (share, digits = 1) => `${Number((100 * share).toFixed(digits))}%`;
export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${units[power]}`;
}

// A moment is the server's, and shows in the browser's zone. A day is from the user's data.
export const moment = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
export const day = (time, timeZone) =>
  new Date(time).toLocaleDateString(undefined, { dateStyle: "medium", timeZone });

export function duration(exactSeconds) {
  const seconds = Math.round(exactSeconds);
  if (seconds < 60) return `${seconds} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}
