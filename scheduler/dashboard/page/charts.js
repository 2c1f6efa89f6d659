// Lines by step, as SVG.
//
// A chart has a `title`, a `legend`, `lines` and `marks`. A line has a `label`, a `colour` and `points`, and may have
// `hasBand`. A point has a step, a value, a least and a most, of which all but the step may be null.

const MARGIN = { right: 10, top: 8, bottom: 20 }, CHARACTER_WIDTH = 6.6, STEP_LABEL_WIDTH = 60, MAX_DOTTED_POINTS = 30;

const clamp = (share) => Math.min(1, Math.max(0, share));
const colourKey = (colour) => element("i", `key colour-${colour}`);
const legendItem = (key, ...label) => element("span", "item", key, ...label);

// Where the axes lie, and the pixel of a step and of a value.
function frameOf(svg, values, steps, isLog) {
  const { width, height } = svg.getBoundingClientRect();
  const vertical = (isLog ? logScale : linearScale)(values);
  const left = 10 + CHARACTER_WIDTH * Math.max(4, ...vertical.ticks.map(({ label }) => label.length));
  const right = width - MARGIN.right, bottom = height - MARGIN.bottom;
  const horizontal = stepScale(steps, Math.min(8, Math.max(2, (right - left) / STEP_LABEL_WIDTH)));
  const x = (step) => (left + clamp(horizontal.share(step)) * (right - left)).toFixed(1);
  const y = (value) => (bottom - clamp(vertical.share(value)) * (bottom - MARGIN.top)).toFixed(1);
  return { x, y, left, right, bottom, horizontal, vertical };
}

function drawAxes({ x, y, left, right, bottom, horizontal, vertical }) {
  const anchor = (step) => (x(step) > right - 12 ? "end" : "middle");
  return [
    ...vertical.ticks.flatMap(({ value, label }) => [
      shape("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { class: "value", x: left - 6, y: y(value), dy: 4, "text-anchor": "end" }, label),
    ]),
    ...horizontal.ticks.map(({ value, label }) => shape("text", { x: x(value), y: bottom + 16, "text-anchor": anchor(value) }, label)),
  ];
}

// A line is broken at a point that cannot be drawn, so that a NaN is not hidden.
function stretchesOf(points, isDrawable) {
  const stretches = [[]];
  for (const point of points) isDrawable(point) ? stretches.at(-1).push(point) : stretches.push([]);
  return stretches.filter((stretch) => stretch.length > 0);
}

function drawLine({ x, y }, { colour, hasBand, points, stretches }) {
  const along = (stretch, key) => stretch.map((point) => `${x(point.step)},${y(point[key] ?? point.value)}`);
  const outline = (stretch) => [...along(stretch, "most"), ...along(stretch, "least").reverse()].join(" ");
  const dotted = stretches.filter((stretch) => stretch.length === 1 || points.length <= MAX_DOTTED_POINTS).flat();
  return shape(
    "g",
    { class: `line colour-${colour}` },
    ...(hasBand ? stretches : []).map((stretch) => shape("polygon", { points: outline(stretch) })),
    ...stretches.map((stretch) => shape("polyline", { points: along(stretch, "value").join(" ") })),
    ...dotted.map((point) => shape("circle", { cx: x(point.step), cy: y(point.value), r: 2.5 })),
  );
}

function drawMark({ x, bottom }, { step, kind, text }) {
  return shape("line", { class: kind, x1: x(step), x2: x(step), y1: MARGIN.top, y2: bottom }, shape("title", {}, text));
}

const drawn = new WeakMap(); // by SVG: its frame and lines, for readings

function drawChart(svg, { lines, marks }, steps, isLog) {
  const isDrawable = ({ value }) => value !== null && (!isLog || value > 0);
  lines = lines.map((line) => ({ ...line, stretches: stretchesOf(line.points, isDrawable) }));
  const values = lines.flatMap((line) => line.stretches.flat().map((point) => point.value));
  if (values.length === 0) {
    const points = lines.flatMap((line) => line.points);
    const why = points.length === 0 ? "No value has been logged."
      : points.some((point) => point.value !== null) ? "No value is above 0, as a log scale needs." : "No value is finite.";
    drawn.delete(svg);
    return update(svg, [shape("text", { x: "50%", y: "50%", "text-anchor": "middle" }, why)]);
  }

  const frame = frameOf(svg, values, steps, isLog);
  drawn.set(svg, { frame, lines });
  update(svg, [...drawAxes(frame), ...marks.map((mark) => drawMark(frame, mark)), ...lines.map((line) => drawLine(frame, line))]);
}

// The cards are kept, and so is what they have drawn until it changes.
function keepCards(wanted) {
  const cards = byId("charts").children;
  while (cards.length > wanted) cards[wanted].remove();
  while (cards.length < wanted) byId("charts").append(element("section", "chart", element("h2", ""), shape("svg", { role: "img" })));
  return [...cards];
}

// All the charts cover the same steps, so that they can be read against each other.
function showCharts(charts, isLog) {
  const ends = charts.flatMap((chart) => chart.lines).flatMap(({ points }) => [points[0], points.at(-1)]).filter(Boolean);
  const steps = [Math.min, Math.max].map((extreme) => extreme(...ends.map((point) => point.step)));
  keepCards(charts.length).forEach(({ children: [heading, svg] }, i) => {
    const { title, legend } = charts[i];
    update(heading, [element("span", "", title), element("small", "legend", ...legend)]);
    svg.setAttribute("aria-label", `${title} by step`);
    drawChart(svg, charts[i], steps, isLog);
  });
}

// Each line's point that is nearest to the pointer.
function showReading({ target, clientX, clientY }) {
  const svg = target.closest("svg"), chart = svg && drawn.get(svg), reading = byId("reading");
  reading.hidden = !chart;
  if (!chart) return;

  const at = clientX - svg.getBoundingClientRect().left, distance = (point) => Math.abs(chart.frame.x(point.step) - at);
  show("reading", ...chart.lines.filter((line) => line.points.length > 0).map(({ label, colour, points }) => {
    const nearest = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    return row("td", [legendItem(colourKey(colour), label), figure(nearest.value, 6), faint(`step ${figure(nearest.step)}`)]);
  }));
  const { width, height } = reading.getBoundingClientRect();
  reading.style.left = `${Math.max(0, Math.min(clientX + 12, document.documentElement.clientWidth - width - 4))}px`;
  reading.style.top = `${clientY + 16 + height > innerHeight ? clientY - height - 12 : clientY + 16}px`;
}

byId("charts").addEventListener("pointermove", showReading);
byId("charts").addEventListener("pointerleave", () => (byId("reading").hidden = true));
