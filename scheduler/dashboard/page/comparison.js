// The page that compares jobs.

const MAX_COMPARED_POINTS = 200;

function jobLabel({ job, colour }) {
  return Object.assign(legendItem(colourKey(colour), link(`#${job.id}`, jobTitle(job))), { title: job.name });
}

// A job that the scheduler refuses, perhaps because it has forgotten it, does not keep the others from being shown.
async function loadComparison(address) {
  const refusals = new Map();
  const getOne = (id, colour, names) => getJob(id, names).then((view) => [{ ...view, colour }], (problem) => {
    if (!(problem instanceof Refusal) || problem.status >= 500) throw problem;
    refusals.set(id, problem.message);
    return [];
  });
  const getViews = async (names) => (await Promise.all(address.jobs.map((id, i) => getOne(id, i, names)))).flat();
  const plotted = await getPlotted(address, getViews);
  return { ...plotted, refusals, differences: await getDifferences(plotted.views.map((view) => view.job.id)) };
}

function showLatest(views, metrics, names) {
  const rows = views.map((view) => {
    const { job, series } = view, values = metrics.map((name) => figure(series.get(name)?.latest));
    const step = job.kind === "training" ? figure(job.step) : "–";
    return row("td", [jobLabel(view), state(job.state), step, job.started ? jobTime(job) : "–", ...values]);
  });
  show("latest", row("th", ["Job", "State", "Step", "Run time", ...metrics.map((name) => metricLabel(name, names))]), ...rows);
}

// A number stands for a private value. Jobs whose values are equal get the same letter.
function differenceCell(value, values) {
  if (typeof value === "string") return element("code", "", value || '""');
  if (value === null) return faint("not set");
  const place = unique(values.filter((each) => each !== null)).indexOf(value);
  return faint(`hidden value ${String.fromCharCode("A".charCodeAt(0) + place)}`);
}

function showDifferences(views, { is_read: isRead, keys }) {
  const ofRead = (items) => items.filter((_, i) => isRead[i]), read = ofRead(views);
  const rows = keys.map(({ key, values }) => row("td", [key, ...ofRead(values).map((value) => differenceCell(value, values))]));
  show("differences", rows.length > 0 && row("th", ["Key", ...read.map(jobLabel)]), ...rows);

  const notes = views.filter((_, i) => !isRead[i]).map(({ job }) => `Job ${job.id} has no job.yaml that can be read.`);
  if (rows.length === 0) notes.push(read.length < 2 ? "There is nothing to compare." : "No key differs.");
  show("differences-note", notes.join(" "));
}

// With more points than pixels, a noisy line would paint over those of the other jobs.
function averaged(points) {
  const size = Math.ceil(points.length / MAX_COMPARED_POINTS);
  return Array.from({ length: Math.ceil(points.length / size) }, (_, i) => {
    const group = points.slice(i * size, (i + 1) * size), values = group.map((point) => point.value).filter(Number.isFinite);
    return { step: group.at(-1).step, value: values.length > 0 ? sum(values) / values.length : null };
  });
}

function comparisonChart(views, name, names) {
  const having = views.filter((view) => view.series.has(name));
  const lines = having.map(({ job, colour, series }) => ({ label: jobTitle(job), colour, points: averaged(series.get(name).points) }));
  return { title: metricLabel(name, names), lines, marks: [], legend: having.map(jobLabel) };
}

function showComparison(address, { views, metrics, refusals, differences }) {
  const names = namesOf(views);
  const notes = address.jobs.filter((id) => refusals.has(id)).map((id) => `Job ${id} is left out: ${refusals.get(id)}.`);
  if (views.length < 2) notes.push("Tick two or more jobs in the list.");
  show("compared", `Comparison of ${count(views.length, "job")}`);
  show("compared-note", notes.join(" "));
  showLatest(views, metrics, names);
  showDifferences(views, differences);

  byId("plots").hidden = !views.some((view) => view.job.kind === "training");
  showPicker(address, views, metrics);
  showCharts(metrics.map((name) => comparisonChart(views, name, names)), address.isLog);
}
