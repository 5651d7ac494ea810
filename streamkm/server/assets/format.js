// Formats numbers and times. The rules for numbers are those of analysis/center_table.py.

const MISSING_TEXT = "-";
// "min2" omits the separator below 10,000, where a number may be a year.
const WHOLE_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 0, useGrouping: "min2" });
const DURATION_UNITS = [["d", 86400], ["h", 3600], ["min", 60]];

const formatCount = (count) => Math.round(count).toLocaleString("en");

/** Format a number with at least three significant digits. A string is returned unchanged. */
function formatNumber(value) {
  if (typeof value !== "number") return value ?? MISSING_TEXT;
  const magnitude = Math.abs(value);
  if (magnitude && (magnitude < 1e-3 || magnitude >= 1e10)) return value.toExponential(2);
  return magnitude >= 100 ? WHOLE_FORMAT.format(value) : String(Number(value.toPrecision(3)));
}

/** Format a share in [0, 1], without rounding a positive one to zero. */
function formatPercent(share) {
  return share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

/** Format a value of `feature`, which is an item of the model's `features`. */
function formatFeatureValue(feature, value) {
  const isShare = feature.statistic === "share" && typeof value === "number";
  return isShare ? `${Math.round(Math.abs(100 * value))}%` : formatNumber(value);
}

/** Format epoch seconds or ISO 8601 text as "2025-03-04 12:30:05", in UTC. */
function formatDateTime(time) {
  const date = new Date(typeof time === "number" ? 1000 * time : time ?? NaN);
  return Number.isNaN(date.getTime())
    ? MISSING_TEXT
    : date.toISOString().replace("T", " ").replace(/\.\d+Z$/, "");
}

const formatTime = (time) => (time === null ? MISSING_TEXT : `${formatDateTime(time)} UTC`);

function formatDuration(seconds) {
  const [unit, length] = DURATION_UNITS.find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${formatCount(seconds / length)} ${unit}`;
}
