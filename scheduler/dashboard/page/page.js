// Polls the cluster and the page that the address names, and shows them.

const POLL_MS = 1000;
const PAGES = {
  job: { load: loadJob, show: showJob, pollMs: POLL_MS },
  comparison: { load: loadComparison, show: showComparison, pollMs: 3 * POLL_MS }, // it asks about every job
};

function openPage(name) {
  for (const part of document.querySelectorAll("[data-page]")) part.hidden = part.dataset.page !== name;
  byId("page").hidden = !name;
}

// Returns the time until the next poll. An answer that is no longer wanted is not shown.
async function poll(isWanted) {
  const address = readAddress(), name = address.isComparison ? "comparison" : "job", page = PAGES[name];
  const cluster = await getCluster(), [first] = cluster.jobs;
  if (!isWanted()) return 0;
  if (address.isComparison) ticked = address.jobs;
  else if (address.jobs.length === 0 && first) address.jobs = [first.id];
  showCluster(cluster, address.jobs);
  if (!address.isComparison && address.jobs.length === 0) return POLL_MS;

  const loaded = await page.load(address);
  if (!isWanted()) return 0;
  openPage(name);
  page.show(address, loaded);
  return loaded.views.some((view) => view.is_loading) ? 0 : page.pollMs;
}

let timer, round = 0;

async function refresh() {
  const ours = ++round, href = location.href;
  const isWanted = () => ours === round && href === location.href; // the address changes before its event comes
  let delay = POLL_MS, trouble = "";
  clearTimeout(timer);
  try {
    delay = await poll(isWanted);
  } catch (problem) {
    trouble = problem instanceof TypeError ? "troupe does not answer; this is what it last said." : problem.message;
    if (problem.status === 404 && isWanted()) openPage(null); // or another job would pass for this one
  }
  if (ours !== round) return;
  show("trouble", trouble);
  timer = setTimeout(refresh, delay);
}

addEventListener("hashchange", ({ oldURL, newURL }) => {
  const pageOf = (url) => new URL(url).hash.split("?")[0];
  if (pageOf(oldURL) !== pageOf(newURL)) byId("rank").value = 0;
  refresh();
});
addEventListener("resize", () => (clearTimeout(timer), (timer = setTimeout(refresh, 100))));
byId("rank").addEventListener("input", refresh);
refresh();
