// Polls the cluster and the chosen job, and shows them.

const POLL_MS = 1000, WINDOW_STEPS = 20, WINDOW_MS = 10000;
const PHASES = ["data", "forward", "backward", "update", "callbacks", "reduce", "vote", "gather"];
const OWN_WORK = PHASES.slice(0, 5); // the rest includes waiting for others
const STRAGGLER = { factor: 1.25, shareOfStep: 0.1 };

const token = new URLSearchParams(location.search).get("token");
const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const count = (n, noun) => `${figure(n)} ${noun}${n === 1 ? "" : "s"}`;

function element(name, className, ...children) {
  const node = Object.assign(document.createElement(name), { className });
  node.append(...children);
  return node;
}

const row = (name, cells) => element("tr", "", ...cells.map((cell) => element(name, "", cell)));
const state = (name) => element("span", `state ${name}`, name);

// What has not changed is left alone, so that a selection or a click survives.
function show(id, ...children) {
  const fresh = element("div", "", ...children);
  if (fresh.innerHTML !== byId(id).innerHTML) byId(id).replaceChildren(...fresh.childNodes);
}

function segment(className, share, title = "") {
  const node = Object.assign(element("div", className), { title });
  node.style.width = `${(100 * share).toFixed(2)}%`;
  return node;
}

function duration(seconds) {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${figure(Math.max(0, seconds) / size, 3)} ${unit}`;
}

async function get(path) {
  const response = await fetch(path, { headers: token ? { Authorization: `Bearer ${token}` } : {} });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

// The cluster

function jobLink(job, chosen) {
  const progress = job.kind === "training" && job.step > 0 ? `, step ${figure(job.step)}` : "";
  const detail = job.reason ?? (job.ended ? job.kind : count(job.workers.length, "worker")) + progress;
  const link = element("a", "", element("div", "row", element("span", "", `${job.id}  ${job.name}`), state(job.state)));
  link.append(element("div", "faint", detail));
  link.href = `#${job.id}`;
  if (job.id === chosen) link.setAttribute("aria-current", "true");
  return link;
}

function nodeCard(node) {
  const room = (noun, all, free) =>
    element("div", "room faint", `${all - free} of ${count(all, noun)}`, element("div", "bar", segment("", (all - free) / all)));
  const card = element("div", "", element("div", "row", element("span", "", node.name), state(node.state)));
  card.title = [node.address, ...node.labels, ...(node.reason ? [node.reason] : [])].join("\n");
  if (node.gpus > 0) card.append(room("GPU", node.gpus, node.free_gpus));
  if (node.cpus > 0) card.append(room("CPU", node.cpus, node.free_cpus));
  return card;
}

function showCluster({ nodes, live, ended, job_count: all }, chosen) {
  const total = (key) => sum(nodes.map((node) => node[key]));
  const room = [count(nodes.length, "node"), count(total("gpus"), "GPU"), count(total("cpus"), "CPU")];
  show("summary", [...room, count(all, "job")].join(" · "));

  const hidden = all - live.length - ended.length;
  const note = all === 0 ? "None has been submitted." : hidden > 0 ? `${figure(hidden)} more; see troupe jobs` : "";
  show("jobs", ...[...live, ...ended].map((job) => jobLink(job, chosen)), element("p", "faint", note));
  show("nodes", ...(nodes.length > 0 ? nodes.map(nodeCard) : [element("p", "faint", "None has joined.")]));
}

// Workers

const earlier = new Map(); // by worker: two readings of its profile, so that a recent slowdown shows

function secondsPerStep(key, worker) {
  const now = { at: Date.now(), steps: worker.steps, ...Object.fromEntries(worker.phases.map((p) => [p.name, p.seconds])) };
  let [from, latest] = earlier.get(key) ?? [{ steps: 0 }, now];
  if (now.steps < latest.steps) [from, latest] = [{ steps: 0 }, now]; // the counts start again at a regroup
  if (now.at - latest.at > WINDOW_MS && now.steps - latest.steps >= WINDOW_STEPS) [from, latest] = [latest, now];
  earlier.set(key, [from, latest]);
  const steps = now.steps - from.steps;
  return steps > 0 ? Object.fromEntries(PHASES.map((name) => [name, (now[name] - (from[name] ?? 0)) / steps])) : null;
}

// Every worker's step takes as long, so a straggler is one whose own work is well over the others' median.
function lag(times, all) {
  const own = (each) => sum(OWN_WORK.map((name) => each[name]));
  const others = all.filter((each) => each && each !== times).map(own).sort((a, b) => a - b);
  if (!times || others.length === 0) return 0;
  const usual = others[(others.length - 1) >> 1];
  const isLate = own(times) > STRAGGLER.factor * usual && own(times) - usual > STRAGGLER.shareOfStep * sum(Object.values(times));
  return isLate ? own(times) / usual : 0;
}

function showWorkers({ job, profiles, marks }) {
  const last = marks.findLast((mark) => mark.workers)?.workers ?? [];
  const workers = job.workers.length > 0 ? job.workers : last.map((worker) => ({
    steps: 0, phases: [], ...worker, ...profiles.findLast((profile) => profile.rank === worker.rank), state: "ended",
  }));
  const all = workers.map((worker) => secondsPerStep(`${job.id} ${marks.at(-1)?.time} ${worker.state} ${worker.node} ${worker.pid}`, worker));
  const longest = Math.max(...all.map((times) => sum(Object.values(times ?? {}))));

  const rows = workers.map((worker, i) => {
    const times = all[i], factor = lag(times, all), ms = (seconds) => `${figure(1000 * seconds, 3)} ms`;
    const device = last.find((each) => each.pid === worker.pid && each.node === worker.node)?.device ?? "";
    const condition = worker.stuck ? element("span", "state stuck", `stuck ${worker.stuck}`)
      : factor ? element("span", "state straggler", `straggler, ${figure(factor, 2)}×`) : state(worker.state);
    const parts = Object.entries(times ?? {}).map(([name, each]) => segment(name, each / longest, `${name}: ${ms(each)}`));
    const step = times ? ms(sum(Object.values(times))) : "";
    return row("td", [worker.rank, worker.node, device, worker.pid || "", condition, step, element("div", "bar", ...parts)]);
  });
  show("workers", row("th", ["Rank", "Node", "Device", "Process", "State", "Step", "Time by phase"]), ...rows);
  show("legend", ...(all.some(Boolean) ? PHASES.flatMap((name) => [element("i", `key ${name}`), name]) : []));
}

// A job

function describeMark(mark) {
  const text = mark.workers ? `${count(mark.workers.length, "worker")}: ${mark.reason}` : "rolled back to here";
  return { step: mark.step, time: mark.time, kind: mark.workers ? "regroup" : "rollback", text };
}

function showFigures({ job, spans, validations, rate }) {
  const training = job.kind !== "training" ? {} : {
    Step: figure(job.step),
    Loss: figure(spans.at(-1)?.loss),
    "Validation loss": figure(validations.at(-1)?.val_loss),
    "Samples a second": figure(job.ended ? null : rate),
  };
  const figures = {
    ...training,
    Workers: job.ended ? "–" : `${job.workers.length} of ${job.max_workers}`,
    Restarts: figure(job.restarts),
    [job.started ? "Run time" : "Waited"]: duration((job.ended ?? Date.now() / 1000) - (job.started ?? job.submitted)),
  };
  show("figures", ...Object.entries(figures).map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))));
}

function showJob(view) {
  const { job, spans, validations } = view;
  const marks = view.marks.filter((mark) => mark.generation !== 1).map(describeMark);
  byId("job").hidden = false;
  byId("charts").hidden = job.kind !== "training";
  byId("history").hidden = marks.length === 0;
  byId("rank").max = job.max_workers - 1;
  show("title", element("div", "row", element("h3", "", `${job.id}  ${job.name}`), state(job.state)));
  show("why", element("span", job.state, job.error ?? job.reason ?? ""));
  showFigures(view);
  showWorkers(view);

  const rows = marks.slice(-8).reverse().map((mark) => row("td", [figure(mark.step), new Date(1000 * mark.time).toLocaleTimeString(), mark.text]));
  show("marks", row("th", ["Step", "Time", "What happened"]), ...rows);
  const dots = validations.map((each) => ({ step: each.step, value: each.val_loss }));
  drawChart(byId("loss"), spans.map((span) => ({ ...span, value: span.loss })), dots, marks);
  drawChart(byId("rate"), spans.map((span) => ({ step: span.step, value: span.rate })), [], marks);
}

function showLog(text) {
  const log = byId("log"), isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
  show("log", text);
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

// Polling

let timer, round = 0;

async function refresh() {
  const ours = ++round;
  let delay = POLL_MS;
  clearTimeout(timer);
  try {
    const cluster = await (await get("api/cluster")).json();
    const chosen = location.hash.match(/^#(\d+)$/)?.[1] ?? [...cluster.live, ...cluster.ended][0]?.id;
    if (ours === round) showCluster(cluster, chosen);
    if (chosen) {
      const view = await (await get(`api/jobs/${chosen}`)).json();
      const log = await (await get(`api/jobs/${chosen}/logs/${Math.max(0, Math.floor(byId("rank").value))}`)).text();
      if (ours !== round) return;
      showJob(view);
      showLog(log);
      delay = view.is_loading ? 0 : delay;
    }
    show("trouble");
  } catch (problem) {
    show("trouble", problem instanceof TypeError ? "troupe does not answer; this is what it last said." : problem.message);
  }
  if (ours === round) timer = setTimeout(refresh, delay);
}

addEventListener("hashchange", () => ((byId("rank").value = 0), refresh()));
byId("rank").addEventListener("input", refresh);
refresh();
