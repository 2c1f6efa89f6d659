// A chart's scales. Each has `share`, which takes a value to its place from 0 to 1, and labelled `ticks`.

// Round numbers between two others.
function roundNumbers(low, high, most, leastGap = 0) {
  const rough = high / most - low / most, power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(leastGap, power * [1, 2, 5, 10].find((factor) => power * factor >= rough));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap + 0); // never -0
}

// With as many digits as tell the ticks apart, and all in one notation.
function labelled(values) {
  const sizes = values.filter(Boolean).map(Math.abs), largest = Math.max(...sizes), smallest = Math.min(...sizes);
  const isExtreme = largest < 1e-3 || smallest < 1e-4 || largest >= 1e12;
  const notation = largest >= 1e4 ? "compact" : "standard";
  const label = (value) =>
    isExtreme && value !== 0 ? exponential(value, 12) : value.toLocaleString("en", { notation, maximumSignificantDigits: 12 });
  return values.map((value) => ({ value, label: label(value) }));
}

// The values' own range and a margin, which need not reach 0: an accuracy may move only from 0.91 to 0.93.
function paddedRange(values, roomIfConstant) {
  const low = Math.min(...values), high = Math.max(...values), size = Math.max(Math.abs(low), Math.abs(high));
  const margin = high - low > 1e-8 * size ? high / 20 - low / 20 : roomIfConstant(size);
  return [low - margin, high + margin];
}

function linearScale(values) {
  const [padded, high] = paddedRange(values, (size) => size / 10 || 1);
  const low = padded < 0 && values.every((value) => value >= 0) ? 0 : padded;
  return { share: (value) => (value - low) / (high - low), ticks: labelled(roundNumbers(low, high, 7)) };
}

// Powers of ten. A range with too few of those gets 2 and 5 between them, or else evenly spaced numbers.
function logTicks(low, high) {
  const powers = roundNumbers(low, high, 6, 1).map((exponent) => 10 ** exponent);
  if (powers.length >= 3 || high - low > 3) return powers;
  const between = [0, 1, 2, 3].flatMap((i) => [1, 2, 5].map((factor) => factor * 10 ** (Math.floor(low) + i)));
  const inside = between.filter((value) => value >= 10 ** low && value <= 10 ** high);
  return inside.length >= 3 ? inside : roundNumbers(10 ** low, 10 ** high, 7);
}

// The values must be above 0.
function logScale(values) {
  const [low, high] = paddedRange(values.map(Math.log10), () => 0.05);
  return { share: (value) => (Math.log10(Math.max(0, value)) - low) / (high - low), ticks: labelled(logTicks(low, high)) };
}

function stepScale([first, last], mostTicks) {
  const [low, high] = first < last ? [first, last] : [Math.max(0, first - 1), last + 1];
  return { share: (step) => (step - low) / (high - low), ticks: labelled(roundNumbers(low, high, mostTicks, 1)) };
}
