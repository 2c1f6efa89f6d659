// One job's page.

const FIGURED_METRICS = ["loss", "val_loss"]; // their latest values are shown, plotted or not

function describeMark({ event, step, time, reason, ...mark }) {
  if (event === "rollback") return { step, time, kind: event, text: "rolled back to here" };
  if (event === "membership") return { step, time, kind: "regroup", text: `${count(mark.workers.length, "worker")}: ${reason}` };
  return { time, kind: event, text: `${event}, with ${count(mark.world_size, "worker")} on ${mark.nodes.join(", ")}: ${reason}` };
}

function showFigures({ job, series, rate }) {
  const training = job.kind !== "training" ? {} : {
    Step: figure(job.step),
    Loss: figure(series.get("loss")?.latest),
    "Validation loss": figure(series.get("val_loss")?.latest),
    "Samples a second": figure(job.ended ? null : rate),
  };
  const figures = {
    ...training,
    Workers: job.ended ? "–" : `${job.workers.length} of ${job.max_workers}`,
    Restarts: figure(job.restarts),
    ...(job.kind === "command" && { Moves: figure(job.moves), Resizes: figure(job.resizes) }),
    [job.started ? "Run time" : "Waited"]: jobTime(job),
  };
  show("figures", ...Object.entries(figures).map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))));
}

// One that the job has got over comes after its figures, and is folded.
function showFailure(job) {
  const { failure } = job, isPresent = presentFailure(job);
  const heading = (how) => `Rank ${failure.rank} ${how}, on node ${failure.node} at ${moment(failure.time)}: ${failure.summary || failure.cause}`;
  const output = () => (failure.output ? element("pre", "", failure.output) : "");
  show("failure", ...(isPresent ? [element("p", "failed", heading("failed first")), output()] : []));
  byId("survived").hidden = !failure || Boolean(isPresent);
  show("survived", ...(byId("survived").hidden ? [] : [element("summary", "faint", heading("had the latest failure")), output()]));
}

function showOrigin(job) {
  const rerun = job.rerun_of ? [", as a rerun of ", link(`#${job.rerun_of}`, `job ${job.rerun_of}`)] : [];
  const submitter = job.submitter && ` (${job.submitter})`;
  show("origin", faint(`Submitted ${moment(job.submitted)} by ${job.owner}${submitter}`), element("span", "faint", ...rerun));
  show("command", job.command);
}

function showHeader(view) {
  const { job } = view;
  show("title", element("div", "row", element("h3", "", jobTitle(job)), state(job.state)));
  show("why", element("span", job.state, job.error ?? job.reason ?? ""));
  showFailure(job);
  showOrigin(job);
  showFigures(view);
}

function showMarks(marks) {
  const rows = marks.slice(-8).reverse().map((mark) => row("td", [figure(mark.step), new Date(1000 * mark.time).toLocaleTimeString(), mark.text]));
  byId("history").hidden = marks.length === 0;
  show("marks", row("th", ["Step", "Time", "What happened"]), ...rows);
}

// One for each metric, except that the two losses share one.
function jobCharts({ names, series }, metrics, marks) {
  const losses = ["loss", "val_loss"], areTogether = losses.every((name) => metrics.includes(name));
  const groups = metrics.flatMap((name) => (!areTogether || !losses.includes(name) ? [[name]] : name === "loss" ? [losses] : []));
  const markKeys = () => unique(marks.map((mark) => mark.kind)).map((kind) => legendItem(element("i", `key ${kind}`), kind));
  return groups.map((group, i) => {
    const lines = group.map((name) => ({
      label: metricLabel(name, names),
      colour: name.startsWith("val_") ? "validation" : 0,
      points: series.get(name)?.points ?? [],
      hasBand: true,
    }));
    const lineKeys = lines.length > 1 ? lines.map((line) => legendItem(colourKey(line.colour), line.label)) : [];
    return { title: lines[0].label, lines, marks, legend: [...lineKeys, ...(i === 0 ? markKeys() : [])] };
  });
}

function showLog(text) {
  const log = byId("log"), isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
  show("log", text);
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

async function loadJob(address) {
  const [id] = address.jobs, getViews = async (names) => [await getJob(id, unique([...FIGURED_METRICS, ...names]))];
  const plotted = await getPlotted(address, getViews);
  return { ...plotted, log: await getLog(id, Math.max(0, Math.floor(byId("rank").value))) };
}

function showJob(address, { views, metrics, log }) {
  const [view] = views, marks = view.marks.filter((mark) => mark.generation !== 1).map(describeMark);
  showHeader(view);
  showWorkers(view);
  showMarks(marks);
  showLog(log);
  byId("rank").max = view.job.max_workers - 1;

  byId("plots").hidden = view.job.kind !== "training";
  showPicker(address, views, metrics);
  showCharts(jobCharts(view, metrics, marks.filter((mark) => mark.step !== undefined)), address.isLog);
}
