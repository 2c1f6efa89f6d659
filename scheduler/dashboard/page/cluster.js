// The list of jobs, with their ticks for a comparison, and the nodes.

let ticked = []; // jobs' ids

function jobDetail(job) {
  const progress = job.kind === "training" && job.step > 0 ? `, step ${figure(job.step)}` : "";
  const usual = (job.ended ? job.kind : count(job.workers.length, "worker")) + progress;
  return `${job.owner} · ${job.reason ?? (presentFailure(job)?.summary || usual)}`;
}

function jobItem(job, isShown) {
  const checked = ticked.includes(job.id), disabled = !checked && ticked.length >= MAX_COMPARED;
  const tick = checkbox({ value: job.id, checked, disabled });
  tick.setAttribute("aria-label", `Compare job ${job.id}`);
  const heading = element("div", "row", element("span", "", jobTitle(job)), state(job.state));
  const opener = link(`#${job.id}`, heading, element("div", "faint detail", jobDetail(job)));
  if (isShown) opener.setAttribute("aria-current", "true");
  return element("div", "job", element("label", "", tick), opener);
}

function showCompareLink() {
  const address = readAddress();
  const opener = link(fragmentOf({ ...address, isComparison: true, jobs: ticked }), `Compare ${count(ticked.length, "job")}`);
  show("compare", ticked.length >= 2 && !address.isComparison ? opener : `Tick 2 to ${MAX_COMPARED} to compare`);
}

function nodeCard(node) {
  const room = (text, all, free) => element("div", "room faint", text, element("div", "bar", segment("", (all - free) / all)));
  const counted = (noun, all, free) => room(`${figure(all - free)} of ${count(all, noun)}`, all, free);
  const gib = (bytes) => figure(bytes / 2 ** 30, 3);
  const card = element("div", "", element("div", "row", element("span", "", node.name), state(node.state)));
  card.title = [node.address, ...node.labels, ...(node.reason ? [node.reason] : [])].join("\n");
  if (node.down_since) {
    card.append(element("div", "faint", `since ${moment(node.down_since)}: ${node.reason}`));
    return card;
  }

  if (node.gpus > 0) card.append(counted("GPU", node.gpus, node.free_gpu_share));
  if (node.cpus > 0) card.append(counted("CPU", node.cpus, node.free_cpus));
  if (node.free_memory < node.memory) card.append(room(`${gib(node.memory - node.free_memory)} of ${gib(node.memory)} GiB`, node.memory, node.free_memory));
  return card;
}

function showCluster({ nodes, jobs, job_count: all }, shownJobs) {
  const up = nodes.filter((node) => !node.down_since), total = (key) => sum(up.map((node) => node[key]));
  const down = up.length < nodes.length ? `, ${figure(nodes.length - up.length)} more down` : "";
  const room = [count(up.length, "node") + down, count(total("gpus"), "GPU"), count(total("cpus"), "CPU")];
  show("summary", [...room, count(all, "job")].join(" · "));

  const hidden = all - jobs.length;
  const note = all === 0 ? "None has been submitted." : hidden > 0 ? `${figure(hidden)} more; see troupe jobs` : "";
  show("jobs", ...jobs.map((job) => jobItem(job, shownJobs.includes(job.id))), element("p", "faint", note));
  show("nodes", ...(nodes.length > 0 ? nodes.map(nodeCard) : [element("p", "faint", "None has joined.")]));
  byId("compare").hidden = all < 2;
  showCompareLink();
}

byId("jobs").addEventListener("change", ({ target }) => {
  ticked = toggled(ticked, target.value, target.checked).slice(0, MAX_COMPARED);
  target.checked = ticked.includes(target.value);
  if (readAddress().isComparison) changeAddress({ jobs: ticked });
  showCompareLink();
});
