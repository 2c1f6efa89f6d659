// Which metrics are plotted, and the controls that choose them.

const LOGGED = "metric:"; // begins the name of a series that comes from `metric` events
const USUAL_METRICS = ["loss", "val_loss", "samples_per_second"], USUAL_LOGGED = 4;
const FILTER_ABOVE = 16, MAX_OFFERED = 60;
const LEFT_OUT = "Some metrics are left out. The dashboard keeps a job's first 1,000, with names of up to 256 bytes.";

const isLogged = (name) => name.startsWith(LOGGED);
const namesOf = (views) => unique(views.flatMap((view) => view.names)).sort((a, b) => isLogged(a) - isLogged(b));

// `names` are all that there are, since a job may log a `loss` beside troupe's own.
function metricLabel(name, names) {
  const own = isLogged(name) ? name.slice(LOGGED.length) : name;
  return isLogged(name) && (own === "" || names.includes(own)) ? `${own} (logged)` : own;
}

function usualMetrics(names) {
  const logged = names.filter(isLogged).slice(0, USUAL_LOGGED);
  return [...USUAL_METRICS.filter((name) => name === "loss" || names.includes(name)), ...logged];
}

let lastUsual = USUAL_METRICS;

// Returns the `metrics` to plot, and the `views` that `getViews` gives for them. The usual metrics depend on the names
// in the answer, so it guesses that they are the same as last time, and asks again if they are not.
async function getPlotted(address, getViews) {
  const asked = address.metrics ?? lastUsual, views = await getViews(asked);
  if (address.metrics) return { metrics: asked, views };
  const metrics = (lastUsual = usualMetrics(namesOf(views)));
  return { metrics, views: metrics.every((name) => asked.includes(name)) ? views : await getViews(metrics) };
}

let picker; // what it last showed

function showChoices() {
  const { names, metrics, hasLeftOut } = picker, isFull = metrics.length >= MAX_PLOTTED;
  const filter = byId("filter").hidden ? "" : byId("filter").value.toLowerCase();
  const matching = names.filter((name) => metricLabel(name, names).toLowerCase().includes(filter));
  const offered = new Set([...matching.slice(0, MAX_OFFERED), ...metrics]);
  show("choices", ...unique([...names, ...metrics]).filter((name) => offered.has(name)).map((name) => {
    const checked = metrics.includes(name);
    return element("label", "choice", checkbox({ value: name, checked, disabled: isFull && !checked }), metricLabel(name, names));
  }));

  const more = matching.filter((name) => !offered.has(name)).length;
  const notes = [
    filter && matching.length === 0 && "No metric has that in its name.",
    more > 0 && `${figure(more)} more; type in the filter to find them.`,
    isFull && `Up to ${MAX_PLOTTED} metrics are plotted at once.`,
    hasLeftOut && LEFT_OUT,
  ];
  show("choices-note", notes.filter(Boolean).join(" "));
}

function showPicker({ isComparison, jobs, isLog }, views, metrics) {
  picker = { isComparison, jobs, metrics, names: namesOf(views), hasLeftOut: views.some((view) => view.has_left_out) };
  byId("filter").hidden = picker.names.length <= FILTER_ABOVE;
  byId("log-scale").checked = isLog;
  showChoices();
}

// With no job in the address the page follows the first in the list. A choice pins it to the one that it was made for.
const choose = (changes) => changeAddress({ ...(picker.isComparison ? {} : { jobs: picker.jobs }), ...changes });

byId("filter").addEventListener("input", showChoices);
byId("log-scale").addEventListener("change", ({ target }) => choose({ isLog: target.checked }));
byId("choices").addEventListener("change", ({ target }) => {
  picker.metrics = toggled(picker.metrics, target.value, target.checked);
  choose({ metrics: picker.metrics });
});
