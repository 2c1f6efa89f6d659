// Curves by step, as SVG. Whatever is shown goes in as text, never as markup.

const MARGIN = { left: 52, right: 12, top: 18, bottom: 20 };

function shape(name, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

function figure(value, digits = 4) {
  if (!Number.isFinite(value)) return "–";
  const isExtreme = value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e9);
  const precision = Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits };
  return isExtreme ? value.toExponential(1) : value.toLocaleString("en", precision);
}

// Round numbers between two others.
function ticks(low, high, leastGap = 0) {
  const rough = (high - low) / 5, power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(leastGap, power * [1, 2, 5, 10].find((factor) => power * factor >= rough));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function axes(svg, steps, values) {
  const { width, height } = svg.getBoundingClientRect();
  const first = Math.min(...steps), last = Math.max(first + 1, ...steps);
  const low = Math.min(0, ...values), high = Math.max(low + 1e-12, ...values);
  const right = width - MARGIN.right, bottom = height - MARGIN.bottom;
  const x = (step) => MARGIN.left + ((step - first) / (last - first)) * (right - MARGIN.left);
  const y = (value) => bottom - ((Math.min(value, high) - low) / (high - low)) * (bottom - MARGIN.top);

  for (const value of ticks(low, high)) {
    const label = value >= 1e4 && value < 1e12 ? value.toLocaleString("en", { notation: "compact" }) : figure(value);
    svg.append(shape("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }));
    svg.append(shape("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, label));
  }
  for (const step of ticks(first, last, 1)) {
    const anchor = x(step) > right - 24 ? "end" : "middle";
    svg.append(shape("text", { x: x(step), y: height - 4, "text-anchor": anchor }, figure(step)));
  }
  return { x, y, first, right, bottom };
}

// `points` have a step and a value, and may have a least and a most. `dots` are shown beside them.
function drawChart(svg, points, dots, marks) {
  svg.replaceChildren();
  points = points.filter((point) => point.value !== null);
  dots = dots.filter((dot) => dot.value !== null);
  const all = [...points, ...dots];
  if (all.length === 0) return svg.append(shape("text", { x: MARGIN.left, y: 100 }, "No step has been taken."));

  const { x, y, first, right, bottom } = axes(svg, all.map((each) => each.step), all.map((each) => each.value));
  const along = (key) => points.map((point) => `${x(point.step).toFixed(1)},${y(point[key] ?? point.value).toFixed(1)}`);
  svg.append(shape("polygon", { class: "band", points: [...along("most"), ...along("least").reverse()].join(" ") }));
  svg.append(shape("polyline", { class: "training", points: along("value").join(" ") }));
  for (const dot of dots) svg.append(shape("circle", { class: "validation", cx: x(dot.step), cy: y(dot.value), r: 2.5 }));
  for (const mark of marks) {
    const at = Math.min(right, x(Math.max(first, mark.step)));
    svg.append(shape("line", { class: mark.kind, x1: at, x2: at, y1: MARGIN.top, y2: bottom }, shape("title", {}, mark.text)));
  }

  const reading = svg.appendChild(shape("text", { class: "reading", x: right, y: 11, "text-anchor": "end" }));
  svg.onpointermove = ({ clientX }) => {
    const distance = (point) => Math.abs(x(point.step) + svg.getBoundingClientRect().left - clientX);
    const nearest = all.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    reading.textContent = `step ${figure(nearest.step)}: ${figure(nearest.value)}`;
  };
}
