// Numbers and times, as text.

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const count = (n, noun) => `${figure(n)} ${noun}${n === 1 ? "" : "s"}`;

// As 1.5e-5, with no trailing zeros.
const exponential = (value, digits) => Number(value.toPrecision(digits)).toExponential().replace("+", "");

function figure(value, digits = 4) {
  if (!Number.isFinite(value)) return "–";
  const isExtreme = value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e9);
  const precision = Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits };
  return isExtreme ? exponential(value, digits) : value.toLocaleString("en", precision);
}

function duration(seconds) {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${figure(Math.max(0, seconds) / size, 3)} ${unit}`;
}

const moment = (seconds) => new Date(1000 * seconds).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

const jobTitle = (job) => `${job.id}  ${job.name}${"array_index" in job ? `[${job.array_index}]` : ""}`;

// The failure that it has not got over, if any.
const presentFailure = ({ failure, state }) =>
  (failure && !failure.was_survived && !["succeeded", "cancelled"].includes(state) ? failure : null);

// How long it has run, or has waited if it has not started.
const jobTime = (job) => duration((job.ended ?? Date.now() / 1000) - (job.started ?? job.submitted));
