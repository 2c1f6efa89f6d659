// A job's workers, and where their time goes.

const WINDOW_STEPS = 20, WINDOW_MS = 10000;
const PHASES = ["data", "forward", "backward", "update", "callbacks", "reduce", "vote", "gather"];
const OWN_WORK = PHASES.slice(0, 5); // the rest includes waiting for others
const STRAGGLER = { factor: 1.25, shareOfStep: 0.1 };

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
  byId("group").hidden = rows.length === 0;
  show("workers", row("th", ["Rank", "Node", "Device", "Process", "State", "Step", "Time by phase"]), ...rows);
  show("legend", ...(all.some(Boolean) ? PHASES.map((name) => legendItem(element("i", `key ${name}`), name)) : []));
}
